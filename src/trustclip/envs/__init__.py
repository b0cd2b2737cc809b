"""Environments. Importing this registers the compiled ones under `trustclip/` ids."""

from trustclip.envs.compiled import CompiledEnv, uniform

__all__ = ["CompiledEnv", "uniform"]
