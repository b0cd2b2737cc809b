"""Environments written as Numba functions over a state array."""

from trustclip.envs.compiled import classic_control
from trustclip.envs.compiled.kernel import uniform
from trustclip.envs.compiled.vector import CompiledEnv

__all__ = ["CompiledEnv", "uniform"]

for _name, _env in (classic_control.ENVS | classic_control.WITHOUT_VELOCITIES).items():
    _env.register(f"trustclip/{_name}")
