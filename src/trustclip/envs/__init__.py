"""Environments. Importing this registers our own under `trustclip/` ids."""

from trustclip.envs.compiled import CompiledEnv, uniform
from trustclip.envs.mujoco import MujocoTask

__all__ = ["CompiledEnv", "MujocoTask", "uniform"]
