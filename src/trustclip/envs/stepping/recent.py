"""The latest episodes of training, whose means are logged.

Each env keeps its own few, and every env weighs the same in a mean. One list for all would hold
mostly the envs with short episodes, or only the last envs of a large batch.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.tensors import Array
from trustclip.envs.stepping.batch import Episode

RECENT_EPISODES = 100
"""The envs share this many between them, and each has at least one."""


@kernel
def _add(rows: Array, rings: Array, counts: Array, in_order: Array, means: Array) -> None:
    n_envs, depth, width = rings.shape
    for row in range(len(rows)):
        if not (0 <= rows[row, 0] < n_envs and rows.shape[1] == 1 + width):
            raise ValueError("a recent episode is impossible")
        env = int(rows[row, 0])
        for column in range(width):
            rings[env, counts[env] % depth, column] = rows[row, 1 + column]
        counts[env] += 1
    for env in range(n_envs):
        n_kept = min(counts[env], depth)
        for column in range(width):
            # Sorted, so that a resumed run, whose rings start elsewhere, rounds the same way.
            for place in range(n_kept):
                value, at = rings[env, place, column], place
                while at and in_order[at - 1] > value:
                    in_order[at] = in_order[at - 1]
                    at -= 1
                in_order[at] = value
            total = 0.0
            for place in range(n_kept):
                total += in_order[place]
            means[env, column] = total / n_kept


class Latest:
    """Each env's latest rows of numbers."""

    def __init__(self, n_envs: int, width: int) -> None:
        self._depth = math.ceil(RECENT_EPISODES / n_envs)
        self._rings = np.zeros((n_envs, self._depth, width))
        self.counts = np.zeros(n_envs, np.int64)
        self._means, self._sorted = np.zeros((n_envs, width)), np.zeros(self._depth)

    def add(self, rows: Array) -> None:
        """Each row is an env's number and then its values. The oldest comes first."""
        _add(np.ascontiguousarray(rows, float), self._rings, self.counts, self._sorted, self._means)

    def rows(self) -> Array:
        """What is kept, as `add` takes it."""
        numbers = self.counts[:, None] + np.arange(-self._depth, 0)
        envs, places = np.nonzero(numbers >= 0)
        return np.column_stack([envs, self._rings[envs, numbers[envs, places] % self._depth]])

    def means(self, envs: slice = slice(None)) -> Array:
        """A row for each of those envs that has any."""
        means: Array = self._means[envs].compress(self.counts[envs], axis=0)
        return means


class RecentEpisodes:
    """The latest episodes' returns and lengths, and the values of their `info`."""

    def __init__(self, n_envs: int, info_keys: Sequence[str]) -> None:
        self._n_envs, self._info_keys = n_envs, info_keys
        self.clear()

    def clear(self) -> None:
        self.results = Latest(self._n_envs, 2)
        """Returns and lengths."""
        self._info: dict[str, Latest] = {}

    def add(self, episodes: Sequence[Episode]) -> None:
        if not episodes:
            return
        envs, scores, lengths, infos = zip(*episodes, strict=True)
        self.results.add(np.array([envs, scores, lengths], float).T)
        for key in self._info_keys if any(infos) else ():
            rows = np.array([envs, [info.get(key, math.nan) for info in infos]], float).T
            self._add_info(key, rows[np.isfinite(rows[:, 1])])

    def _add_info(self, key: str, rows: Array) -> None:
        if key not in self._info:
            self._info[key] = Latest(self._n_envs, 1)
        self._info[key].add(rows)

    def info_means(self) -> dict[str, Array]:
        """For each key, the mean of each env that has given it."""
        means = {key: np.zeros(0) for key in self._info_keys}
        return means | {key: latest.means()[:, 0] for key, latest in self._info.items()}

    def save_state(self) -> dict[str, Any]:
        info = [(key, latest.rows()) for key, latest in self._info.items()]
        return {"results": self.results.rows(), "info": info}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """The envs may have become fewer, and the keys others."""
        self.results.add(state["results"][state["results"][:, 0] < self._n_envs])
        for key, rows in state["info"]:
            if key in self._info_keys:
                self._add_info(key, rows[rows[:, 0] < self._n_envs])
