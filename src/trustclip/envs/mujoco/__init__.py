"""Tasks on many MuJoCo simulations. Only `simulations.py` imports MuJoCo itself."""

from trustclip.envs.mujoco.gymnasium_tasks import TASKS
from trustclip.envs.mujoco.task import MujocoTask

__all__ = ["MujocoTask"]

for _task in TASKS:
    _task.register(f"trustclip/{_task.__name__}-v5")
