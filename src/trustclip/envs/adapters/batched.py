"""What the drivers of envs that step as one batch share. They read columns, never single envs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs import checks
from trustclip.envs.checks import InterfaceError
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.episodes import EpisodeEnd, number_in
from trustclip.envs.saving import has_protocol, own_state, unpacked


class Ends(NamedTuple):
    """The `EpisodeEnd`s of one step, as columns. NaN means that the env did not say."""

    step: int
    envs: Array
    whole: Array
    scores: Array
    lengths: Array
    info: dict[str, Array]

    @property
    def says_anything(self) -> bool:
        columns = [self.scores, self.lengths, *self.info.values()]
        return not (self.whole.all() and np.isnan(columns).all())

    def each(self) -> list[EpisodeEnd]:
        columns = self.envs, self.whole, self.scores, self.lengths, *self.info.values()
        return [
            EpisodeEnd(
                self.step,
                env,
                whole,
                None if np.isnan(score) else score,
                int(length) if length > 0 else None,
                {key: x for key, x in zip(self.info, values, strict=True) if not np.isnan(x)},
            )
            for env, whole, score, length, *values in zip(
                *(column.tolist() for column in columns), strict=True
            )
        ]


class BatchDriver(Driver):
    def __init__(self, env: Any, config: DriverConfig) -> None:
        super().__init__(env.num_envs, config.encoder, config.codec)
        self.env, self._info_keys, self._evaluating = env, config.info_keys, config.evaluating
        self._ends: list[Ends] = []

    def _column(self, name: str, values: Any) -> Array:
        column = to_numpy(values)
        if column.size != self.n_envs or column.dtype.kind not in "biuf":
            raise InterfaceError(
                f"{name} is {checks.shown(values)}: return an array of {self.n_envs} numbers"
            )
        return column.reshape(-1)

    def _leaves(self, batch: Any, n_envs: int | None = None) -> list[Array]:
        """The observations of `n_envs` envs, or of all, as `write_batch` takes them."""
        n_envs = n_envs or self.n_envs
        if (arrays := self.encoder.batch_leaves(batch, n_envs)) is None:
            raise InterfaceError(
                f"the observations are {checks.shown(batch)}: return one for each of "
                f"{n_envs} envs, with the entries and shapes of {checks.shown(self.encoder.space)}"
            )
        return arrays

    def _note_ends(
        self,
        envs: Array,
        infos: Sequence[Any],
        whole: Array | None = None,
        scores: Array | None = None,
        lengths: Array | None = None,
    ) -> None:
        """The episodes of `envs` have ended. `infos` are searched in turn for the `info_keys`."""
        unknown = np.full(len(envs), np.nan)
        self._ends.append(
            Ends(
                self._n_steps,
                envs,
                np.ones(len(envs), bool) if whole is None else whole,
                unknown if scores is None else scores,
                unknown if lengths is None else lengths,
                {key: numbers_in(infos, [key], envs) for key in self._info_keys},
            )
        )

    def drain_episodes(self) -> list[EpisodeEnd]:
        ends, self._ends = self._ends, []
        if not any(each.says_anything for each in ends):
            return []
        return [end for each in ends for end in each.each()]

    def save_state(self) -> Any:
        saved = own_state(self.env) if has_protocol(self.env) else None
        return saved and {"vector": saved["state"]}

    def load_state(self, state: Any) -> bool:
        if not (has_protocol(self.env) and isinstance(state, dict) and "vector" in state):
            return False
        self.env.load_state(unpacked(state["vector"]))
        return True


def numbers_in(infos: Sequence[Any], path: Sequence[str], envs: Array) -> Array:
    """For each of `envs`, the number at `path` in the first of `infos` that has one, or NaN."""
    found = np.full(len(envs), np.nan)
    for info in infos:
        found = np.where(np.isnan(found), _numbers(info, path, envs), found)
    return found


def _numbers(info: Any, path: Sequence[str], envs: Array) -> Any:
    """`info` is batched key by key, as in Gymnasium, or holds an object for each env."""
    if not isinstance(info, Mapping):
        return np.array([_number(info[env], path) for env in envs.tolist()], float)
    key, *rest = path
    if (value := info.get(key)) is None or not _is_batched(value):
        return np.nan
    is_given = to_numpy(info["_" + key])[envs] if "_" + key in info else True
    if rest:
        return np.where(is_given, _numbers(value, rest, envs), np.nan)
    if not isinstance(value, Mapping | list | tuple):
        value = to_numpy(value)
        if value.dtype.kind in "biuf" and value.size == len(value):
            return np.where(is_given, value.reshape(-1)[envs], np.nan)
    each = [{key: value if isinstance(value, Mapping) else value[env]} for env in envs.tolist()]
    return np.where(is_given, np.array([number_in(one, key) for one in each], float), np.nan)


def _is_batched(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) or np.ndim(value) > 0


def _number(info: Any, path: Sequence[str]) -> float | None:
    for key in path[:-1]:
        info = info.get(key) if isinstance(info, Mapping) else None
    return number_in(info, path[-1]) if isinstance(info, Mapping) else None
