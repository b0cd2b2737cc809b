"""MuJoCo's batch, with what episodes need of it: restarts, blow-ups, saving and pictures."""

import os
import sys
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS, Batch, SimulationError

from trustclip.backends.cpu.threads import thread_count
from trustclip.backends.tensors import Array
from trustclip.envs.checks import shown

_WARNINGS = mujoco.mjtWarning
# After any of these MuJoCo carries on, from the simulation's defaults or with no controls.
_UNSTABLE = slice(_WARNINGS.mjWARN_BADQPOS.value, _WARNINGS.mjWARN_BADCTRL.value + 1)


class Simulations(Batch):  # type: ignore[misc]
    """The `sim` of a `MujocoTask`. It notes which fields the task reads and randomises."""

    def __init__(self, model: Any, n_envs: int, keyframe: str | None, persistent: bool) -> None:
        """A bad model or keyframe is a ValueError."""
        self._outputs: dict[str, Array] = {}
        self._unrandomised: dict[str, Array] = {}
        """The per-env model fields, as each episode finds them."""
        self._renderer: Any = None
        model = _compiled(model)
        super().__init__(model, n_envs, min(thread_count(), n_envs), persistent)
        names = [model.key(at).name for at in range(model.nkey)]
        if keyframe is not None and keyframe not in names:
            raise ValueError(f"it has no keyframe {keyframe!r}, but {names or 'none'}")
        self._keyframe = -1 if keyframe is None else names.index(keyframe)
        self._scratch = mujoco.MjData(model)
        self._qvel = self.qvel
        self._n_unstable = self.warning[:, _UNSTABLE, 1]
        self.reset(keyframe=self._keyframe)

    def bind(self, name: str) -> Array:
        array: Array = super().bind(name)
        if not array.flags.writeable and name not in self._outputs:
            self._outputs[name] = array
            self.forward()  # or it would read as zeros until the next step
        return array

    def expand(self, name: str) -> Array:
        array: Array = super().expand(name)
        if name not in self._unrandomised:
            self._unrandomised[name] = array.copy()
        return array

    def model_bytes(self) -> dict[str, bytes]:
        """Each field of `model`. The simulations run on a copy, which no later change reaches."""
        return {name: np.array(attrgetter(name)(self.model)).tobytes() for name in MODEL_FIELDS}

    def keep_model_fields(self) -> None:
        """Let every later episode start from the fields as they are now."""
        self._unrandomised = {name: self.expand(name).copy() for name in self._unrandomised}

    def clear(self, envs: Array) -> None:
        """Put these envs back at the keyframe, with no trace of their last episode."""
        for name, values in self._unrandomised.items():
            self.expand(name)[envs] = values[envs]
        if self._unrandomised:
            self.set_const(envs)
        self.reset(envs, self._keyframe)

    def settle(self, envs: Array) -> None:
        """Compute what follows from the state and the model fields that were written."""
        if self._unrandomised:
            self.set_const(envs)
        self.forward(envs)

    def advance(self, envs: Array | None, substeps: int, max_speed: float) -> Array | None:
        """Step these envs, or all. Gives those that blew up, if any did, and clears them."""
        failed = None
        try:
            self.step(envs, substeps)
        except SimulationError as error:
            failed = error.ids
        is_sound = np.abs(self._qvel) <= max_speed
        # Counting is several times as quick as `all` and `any`, which matters in a small batch.
        n_wrong = is_sound.size - np.count_nonzero(is_sound) + np.count_nonzero(self._n_unstable)
        if failed is None and not n_wrong:
            return None
        is_blown = ~is_sound.all(axis=1) | self._n_unstable.any(axis=1)
        if failed is not None:
            is_blown[failed] = True
        self.clear(blown := np.flatnonzero(is_blown))  # so that the task's code meets no NaN
        return blown

    def contact_forces(self, out: Array) -> None:
        """Write each body's `cfrc_ext`, which a step leaves out. The batch must be persistent."""
        data = self._scratch
        for env in range(self.nsim):
            mujoco.mj_rnePostConstraint(self.model, self.get_data(env, data))
            out[env] = data.cfrc_ext

    def owns(self, array: Array) -> bool:
        """Whether this is a view of the batch's own memory."""
        own = self.state, *self._outputs.values(), *map(self.expand, self._unrandomised)
        return any(np.may_share_memory(array, each) for each in own)

    def save_state(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "fields": {name: self.expand(name) for name in self._unrandomised},
            # They are a substep behind the state, so they cannot be computed from it.
            "outputs": dict(self._outputs),
        }

    def load_state(self, saved: dict[str, Any]) -> None:
        for name, values in saved["fields"].items():
            self.expand(name)[...] = values
        if saved["fields"]:  # a batch that runs on `set_models` has none, and refuses this
            self.set_const()
        outputs = [(self.bind(name).view(), values) for name, values in saved["outputs"].items()]
        for output, values in outputs:
            output.flags.writeable = True
            output[...] = values
        self.state[...] = saved["state"]

    def picture(self, env: int, camera: str | None) -> Array:
        """From the model's first camera, if none is named. Its `<global>` gives the size."""
        if self._renderer is None:
            if not _can_draw():  # MuJoCo may then abort the process
                raise RuntimeError("there is no screen")
            size = self.model.vis.global_
            self._renderer = mujoco.Renderer(self.get_model(env), size.offheight, size.offwidth)
        model = self.get_model(env, self._renderer.model)
        mujoco.mj_forward(model, data := self.get_data(env, self._scratch))
        self._renderer.update_scene(data, camera or (0 if model.ncam else -1))
        frame: Array = self._renderer.render()
        return frame

    def close_renderer(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None


def _can_draw() -> bool:
    has_screen = sys.platform != "linux" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")
    return bool(has_screen) or os.getenv("MUJOCO_GL", "").lower() in ("egl", "osmesa")


def _compiled(model: Any) -> Any:
    if isinstance(model, mujoco.MjModel):
        return model
    if isinstance(model, mujoco.MjSpec):
        return model.compile()
    if isinstance(model, str) and model.lstrip().startswith("<"):
        return mujoco.MjModel.from_xml_string(model)
    if isinstance(model, str | os.PathLike):
        return mujoco.MjModel.from_xml_path(os.fspath(model))
    raise ValueError(f"it is {shown(model)}, not a path, MJCF text, an MjSpec or an MjModel")
