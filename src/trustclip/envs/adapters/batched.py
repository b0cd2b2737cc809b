"""What the drivers of envs that step as one batch share. They read columns, never single envs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs import checks
from trustclip.envs.checks import InterfaceError
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.requests import Request
from trustclip.envs.saving import load_batch, save_batch
from trustclip.envs.stepping.episodes import EpisodeEnd
from trustclip.envs.stepping.info_keys import each_step_key, number_in, over_steps, paths_of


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
    """The base of drivers whose envs are one object, which steps them all."""

    def __init__(self, env: Any, config: DriverConfig) -> None:
        super().__init__(env.num_envs, config.encoder, config.codec)
        self.env = env
        self._info_keys = config.info_keys
        self._evaluating = config.evaluating
        self._ends: list[Ends] = []
        self._tallies = {
            key: np.zeros((self.n_envs, 2)) for key in config.info_keys if each_step_key(key)
        }
        """For each sum or mean over steps, each env's total and count so far."""

    def _forget_ends(self) -> None:
        self._ends = []
        self._restart_tallies(slice(None))

    def _restart_tallies(self, envs: Array | slice) -> None:
        for tally in self._tallies.values():
            tally[envs] = 0

    def _tally(self, infos: Sequence[Any]) -> None:
        """Call this at each step, before `_note_ends`."""
        for key, tally in self._tallies.items():
            envs = np.flatnonzero(self.valid)
            values = _values_of(each_step_key(key) or key, infos, envs)
            is_given = ~np.isnan(values)
            tally[envs[is_given], 0] += values[is_given]
            tally[envs[is_given], 1] += 1

    def _episode_values(self, key: str, infos: Sequence[Any], envs: Array) -> Array:
        values = _values_of(key, infos, envs)
        if key in self._tallies:
            totals, counts = self._tallies[key][envs].T
            chosen = np.isnan(values) & (counts > 0)
            values[chosen] = over_steps(key, totals[chosen], counts[chosen])
        return values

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
                {key: self._episode_values(key, infos, envs) for key in self._info_keys},
            )
        )
        self._restart_tallies(envs if whole is None else envs[whole])

    def drain_episodes(self) -> list[EpisodeEnd]:
        ends, self._ends = self._ends, []
        if not any(each.says_anything for each in ends):
            return []
        return [end for each in ends for end in each.each()]

    def ask(self, request: Request) -> list[Any]:
        return [request.put_to(self.env)]

    def env_to_draw(self) -> Any:
        return self.env

    def save_state(self) -> Any:
        saved = save_batch(self.env)
        tallies = [(key, tally.copy()) for key, tally in self._tallies.items()]
        return saved and saved | {"tallies": tallies}

    def load_state(self, state: Any) -> bool:
        if not load_batch(self.env, state):
            return False
        for key, tally in state.get("tallies", ()):
            if key in self._tallies:
                self._tallies[key][...] = tally
        return True


def _values_of(key: str, infos: Sequence[Any], envs: Array) -> Array:
    found, *others = (numbers_in(infos, path, envs) for path in paths_of(key))
    for other in others:
        found = np.where(np.isnan(found), other, found)
    return found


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
