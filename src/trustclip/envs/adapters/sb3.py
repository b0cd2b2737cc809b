"""Stable-Baselines3's `VecEnv` as a Gymnasium `VectorEnv`, without importing that library."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from trustclip.envs.adapters.base import NORMALISER_MARK
from trustclip.envs.adapters.vector import VectorAdapter
from trustclip.envs.checks import MASK, MASK_COMES_AND_GOES, InterfaceError
from trustclip.envs.stepping.episodes import SPLITS_GAMES

_PACKAGE = "stable_baselines3.common.vec_env."
# SB3 trains without `has_attr` and `seed`, so many a `VecEnv` leaves them out.
_NOT_IMPLEMENTED = (AttributeError, NotImplementedError)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def is_vec_env(thing: Any) -> bool:
    return _PACKAGE + "base_vec_env.VecEnv" in map(_full_name, type(thing).__mro__)


def vec_env_layers(vec_env: Any) -> list[Any]:
    """The wrappers from the outside in, and then the `VecEnv` itself."""
    layers = [vec_env]
    while is_vec_env(vars(layers[-1]).get("venv")):
        layers.append(layers[-1].venv)
    return layers


class Sb3Adapter(VectorAdapter):
    """A `VecEnv`, which is stepped as a Gymnasium `VectorEnv`."""

    accepts = staticmethod(is_vec_env)

    def __init__(self, env: Any) -> None:
        super().__init__(Sb3VectorEnv(env))

    def layers(self) -> Any:
        return self.env.layers

    def normalises_itself(self) -> bool:
        has_vec_normalize = any("ret_rms" in vars(layer) for layer in self.layers())
        return has_vec_normalize or _has_attr(self.layers()[0], NORMALISER_MARK)

    def single_envs(self) -> Any:
        return self.env.envs


class Sb3VectorEnv(VectorEnv[Any, Any, Any]):
    """A `VecEnv` resets in the step that ends an episode, and has a list of infos."""

    def __init__(self, vec_env: Any) -> None:
        self.layers = vec_env_layers(vec_env)
        is_plain = _full_name(type(vec_env)) == _PACKAGE + "dummy_vec_env.DummyVecEnv"
        own_masks = _own_masks(self.layers)
        self.envs = vec_env.envs if is_plain and not own_masks else None
        """The single envs, if nothing is lost by stepping them directly."""
        self._vec_env = vec_env
        self.num_envs = vec_env.num_envs
        inside = vars(self.layers[-1]).get("venv")
        self._gymnasium_env = inside if isinstance(inside, VectorEnv) else None
        """SuperSuit's `VecEnv` is a thin cover over one of these."""
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.render_mode = getattr(vec_env, "render_mode", None)
        self.single_observation_space = vec_env.observation_space
        self.single_action_space = vec_env.action_space
        self.observation_space = batch_space(vec_env.observation_space, self.num_envs)
        self.action_space = batch_space(vec_env.action_space, self.num_envs)
        if own_masks:
            self.action_masks = own_masks
        elif _has_attr(vec_env, "action_masks"):
            self.action_masks = lambda: vec_env.env_method("action_masks")
        if _has_attr(vec_env, SPLITS_GAMES):
            setattr(self, SPLITS_GAMES, True)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._seed(seed)
        observations = self._vec_env.reset()
        return observations, _masks(self._reset_infos())

    def _seed(self, seed: int) -> None:
        try:
            self._vec_env.seed(seed)
        except _NOT_IMPLEMENTED as error:
            if self._gymnasium_env is not None:
                self._gymnasium_env.reset(seed=seed)
                return
            message = f"this VecEnv cannot be seeded, so its episodes will not repeat ({error!r})"
            warnings.warn(message, stacklevel=1)

    def _reset_infos(self) -> list[dict[str, Any]]:
        return getattr(self.layers[-1], "reset_infos", None) or [{}] * self.num_envs

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if isinstance(actions, dict | tuple):  # a VecEnv looks for env i's action at index i
            actions = list(iterate(self.action_space, actions))
        observations, rewards, dones, infos = self._vec_env.step(actions)
        dones = np.asarray(dones, bool)
        truncated = dones & [bool(info.get("TimeLimit.truncated")) for info in infos]
        # With no final observation nothing can be bootstrapped, and SB3 then does not either.
        truncated &= ["terminal_observation" in info for info in infos]
        each = iterate(self.observation_space, observations) if dones.any() else ()
        finals = [
            info.get("terminal_observation", first)
            for info, first in zip(infos, each, strict=False)
        ]
        # SuperSuit adds a new episode's info to the step's, and leaves `reset_infos` as it was.
        resets = self._reset_infos() if self._gymnasium_env is None else infos
        acted_on = [resets[index] if done else infos[index] for index, done in enumerate(dones)]
        info = {"final_obs": finals, "final_info": infos, **_masks(acted_on)}
        return observations, rewards, dones & ~truncated, truncated, info

    def render(self) -> Any:
        return self._vec_env.get_images()  # its `render` tiles all the envs

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self._vec_env.env_method(name, *arguments, **keywords)
        except _NOT_IMPLEMENTED:
            if name == "has_wrapper_attr":  # it has no Gymnasium envs to ask
                return [False]
            raise

    def close_extras(self, **kwargs: Any) -> None:
        self._vec_env.close()

    def __del__(self) -> None:
        """Some Gymnasium versions close here, but the `VecEnv` may be the user's."""


def _own_masks(layers: list[Any]) -> Callable[[], Any] | None:
    """The outermost `action_masks` of a whole batch. `has_attr` asks only the single envs."""
    for layer in layers:
        if inspect.getattr_static(layer, "action_masks", None) is not None:
            found = layer.action_masks
            return found if callable(found) else partial(getattr, layer, "action_masks")
    return None


def _has_attr(vec_env: Any, name: str) -> bool:
    try:
        return bool(vec_env.has_attr(name))
    except _NOT_IMPLEMENTED:
        return False


def _masks(infos: list[dict[str, Any]]) -> dict[str, Any]:
    masks = [info[MASK] for info in infos if MASK in info]
    if 0 < len(masks) < len(infos):
        raise InterfaceError(MASK_COMES_AND_GOES)
    return {MASK: masks} if masks else {}
