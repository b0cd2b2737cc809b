"""The values that the latest training episodes gave for the chosen keys of `info`."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trustclip.envs.batch import RECENT_EPISODES, Episode
from trustclip.ppo.ranks import Ranks


class RecentInfo:
    def __init__(self, keys: Sequence[str], saved: Iterable[tuple[str, list[float]]]) -> None:
        before = dict(saved)
        self._values = {key: deque(before.get(key, ()), RECENT_EPISODES) for key in keys}

    def add(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            for key, value in episode.info.items():
                if math.isfinite(value):
                    self._values[key].append(value)

    def means(self, ranks: Ranks) -> Mapping[str, float]:
        """Over all ranks, of the keys that some episode gave. Every rank must call this."""
        sums = np.array([(sum(each), len(each)) for each in self._values.values()], float)
        ranks.add_up(sums)
        return {
            key: total / count
            for key, (total, count) in zip(self._values, sums.tolist(), strict=True)
            if count
        }

    def save_state(self) -> list[tuple[str, list[float]]]:
        return [(key, list(values)) for key, values in self._values.items()]
