"""Makes an agent from an SB3 `.zip`, and the statistics of its `VecNormalize`."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.cpu.moments import EPSILON, LIMIT
from trustclip.backends.tensors import Array
from trustclip.checkpoints.changes import refuse_misfits
from trustclip.checkpoints.sb3.files import Sb3File
from trustclip.checkpoints.sb3.weights import converted_weights
from trustclip.envs.adapters.sb3 import Sb3VectorEnv, is_vec_env
from trustclip.envs.making import is_env
from trustclip.errors import UsageError
from trustclip.policies.base import Policy
from trustclip.settings.config import PPOConfig


class _Statistics(NamedTuple):
    """Each is an array or a number, or for a Dict a mapping from its keys to those."""

    mean: Any
    var: Any
    count: Any


def prepare(
    path: Path, env: Any, settings: Mapping[str, Any], vec_normalize: Any
) -> tuple[Any, PPOConfig, Callable[[Policy], None]]:
    """The env and the config to make the agent from, and what fills in its policy."""
    file = Sb3File(path)
    if env is None:
        raise UsageError(f"{path} is SB3's, and holds its spaces only as pickles: give the env too")
    env, found, n_frames = _without_vec_normalize(env)
    vec_normalize = found if vec_normalize is None else vec_normalize
    if vec_normalize is None and file.data.get("_last_original_obs") is not None:
        warnings.warn(
            f"{path} trained under VecNormalize. If that normalised observations, the agent needs "
            "its statistics to act well: pass vec_normalize= to PPO.load",
            stacklevel=3,
        )
    statistics = _statistics(vec_normalize, max(1, file.data.get("num_timesteps", 1)))

    saved = PPOConfig.checked(file.settings(settings))
    config = saved.replace(**settings)
    if "observations" in statistics:
        config, saved = config.replace(norm_obs=True), saved.replace(norm_obs=True)
    if "rewards" in statistics and config.norm_reward is None:
        config = config.replace(norm_reward=True)
    config = config.replace(frame_stack=n_frames or config.frame_stack)
    refuse_misfits(saved.replace(frame_stack=config.frame_stack), config, saved.policy)
    values = {name: getattr(config, name) for name in config.model_fields_set}
    if is_env(env):
        del values["n_envs"]

    def fill(policy: Policy) -> None:
        try:
            policy.load_weights(converted_weights(file, policy))
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise file.refusal(f"it does not fit this env ({error!r:.120})") from error
        policy.masked = file.masked
        for name in statistics.keys() & policy.normalizers.keys():
            policy.normalizers[name].load(_moments(statistics[name], policy, name))

    return env, PPOConfig.checked(values | {"policy": saved.policy}), fill


def _without_vec_normalize(env: Any) -> tuple[Any, Any, int | None]:
    """The agent normalises for itself. Gives the env inside, the wrapper, and any frame stack."""
    layers = Sb3VectorEnv(env).layers if is_vec_env(env) else []
    kinds = [type(layer).__name__ for layer in layers]
    if "VecNormalize" not in kinds:
        return env, None, None
    at, n_frames = kinds.index("VecNormalize"), None
    for kind, layer in zip(kinds[:at], layers, strict=False):
        if kind == "VecFrameStack":
            n_frames = layer.stacked_obs.n_stack
        elif kind not in ("VecTransposeImage", "VecMonitor"):
            raise UsageError(
                f"{kind} wraps the VecNormalize: give the env without it, and pass it as "
                "vec_normalize="
            )
    return layers[at].venv, layers[at], n_frames


def _statistics(given: Any, default_count: int) -> dict[str, _Statistics]:
    if given is None:
        return {}
    if isinstance(given, Mapping) and {"mean", "var"} <= given.keys() <= {"mean", "var", "count"}:
        return {"observations": _Statistics(**{"count": default_count, **given})}
    if not hasattr(given, "ret_rms"):
        raise UsageError(
            'vec_normalize must be a VecNormalize or {"mean": ..., "var": ...}. Its file is a '
            "pickle, so open it yourself, with VecNormalize.load, if you trust it"
        )
    found = {}
    if given.norm_obs:
        if (given.clip_obs, given.epsilon) != (LIMIT, EPSILON):
            raise UsageError("only VecNormalize's default clip_obs and epsilon are supported")
        rms = given.obs_rms
        found["observations"] = _Statistics._make(
            {key: getattr(each, name) for key, each in rms.items()}
            if isinstance(rms, dict)
            else getattr(rms, name)
            for name in _Statistics._fields
        )
    if given.norm_reward:
        found["rewards"] = _Statistics(given.ret_rms.mean, given.ret_rms.var, given.ret_rms.count)
    return found


def _moments(statistics: _Statistics, policy: Policy, name: str) -> Array:
    """Rows of count, mean and sum of squared deviations."""
    if name == "rewards":
        return np.array(
            [[statistics.count], [statistics.mean], [statistics.var * statistics.count]]
        )
    encoder, moments, start = policy.encoder, policy.normalizers[name].moments.copy(), 0
    for leaf, size in zip(encoder.leaves, encoder.sizes, strict=True):
        columns, start = slice(start, start + size), start + size
        is_normalised = encoder.continuous[columns].any()
        if leaf.path and is_normalised != (leaf.path[0] in statistics.mean):
            raise UsageError(
                f"statistics are needed for just the Boxes that are not images: see {leaf.name!r}"
            )
        if is_normalised:
            try:
                mean, var, count = (
                    np.broadcast_to(leaf.pick(x) if isinstance(x, Mapping) else x, leaf.space.shape)
                    for x in statistics
                )
                if not (np.isfinite([mean, var, count]).all() and var.min() >= 0 < count.min()):
                    raise ValueError("they must be finite, and not negative")
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(f"the statistics do not fit {leaf.space}: {error}") from error
            moments[:, columns] = np.reshape([count, mean, var * count], (3, -1))
    return moments
