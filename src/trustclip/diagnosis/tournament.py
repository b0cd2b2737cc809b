"""Ratings from games in which every entrant has met every other, on every side.

Two entrants are compared where all else is equal: on the same side, against the same opponent,
from the same seed. So no return is held against another side's, which may be on another scale.
A rating is Bradley and Terry's (1952), on Elo's scale:

    P(i does better than k) = 1 / (1 + 10 ** ((rating[k] - rating[i]) / 400)), with a tie as half
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.diagnosis.actors import RANDOM
from trustclip.diagnosis.comparison import Comparison
from trustclip.diagnosis.intervals import RISK, Estimate, Noise, interval, noise_of_mean
from trustclip.errors import printable
from trustclip.formatting import format_number

_ELO = 400 / math.log(10)
_RESAMPLES, _NEWTON_STEPS = 400, 30


@dataclass(frozen=True, repr=False, eq=False)
class Tournament(Comparison):
    """What `compare` gives for a contest: a `cross_table`, `ratings` and the `winner`.

    Its `returns` and `means` are those against random moves.
    """

    games: dict[str, Array] = field(default_factory=dict)
    """Each side's returns, by (entrant, opponent, seed, episode). NaN where they cannot meet."""

    @property
    def cross_table(self) -> dict[str, dict[str, dict[str, float]]]:
        """`cross_table[side][entrant][opponent]` is the entrant's mean return on that side."""
        places = {name: [*self.returns].index(name) for name in self.ranking}
        table = {}
        for side, games in self.games.items():
            means = games.mean(axis=(2, 3))
            rows = {
                name: {
                    k: float(means[at, x]) for k, x in places.items() if np.isfinite(means[at, x])
                }
                for name, at in places.items()
            }
            table[side] = {name: row for name, row in rows.items() if row}
        return table

    @property
    def ratings(self) -> dict[str, Estimate]:
        """Best first, each with its 95% interval. Random moves have 0."""
        return {name: self._lead(name, RANDOM, RISK) for name in self.ranking}

    @property
    def ranking(self) -> list[str]:
        """The entrants, best first."""
        ratings = dict(zip(self.returns, self._fits[0], strict=True))
        return sorted(ratings, key=lambda name: -ratings[name])

    def gain(self, name: str, over: str) -> Estimate:
        """One rating less another. 95% of the time, the intervals of all pairs hold."""
        lead = self._lead(name, over, RISK / math.comb(len(self.returns), 2))
        first, second = map([*self.returns].index, (name, over))
        has_common_side = self._points[first, second].any() or self._points[second, first].any()
        return lead if has_common_side else Estimate(lead.mean, -math.inf, math.inf)

    def _lead(self, name: str, over: str, risk: float) -> Estimate:
        first, second = map([*self.returns].index, (name, over))
        whole, resampled, by_seed = (x[..., first] - x[..., second] for x in self._fits)
        # Episodes that all agree show no spread, so allow for one more that would go the other way.
        n_episodes, odds = self._points.shape[-1], 1 + math.exp(abs(whole) / _ELO)
        upset = _ELO * min(1.0, odds / (n_episodes + 1)) * (name != over)
        noises = [Noise(float(resampled.var()) + upset**2, n_episodes - 1)]
        if len(by_seed) > 1:
            noises.append(noise_of_mean(by_seed.tolist()))
        return interval(float(whole), noises, risk)

    @cached_property
    def _points(self) -> Array:
        """What an entrant has scored off another, by (entrant, other, seed, episode)."""
        points = np.zeros(next(iter(self.games.values())).shape)
        for games in self.games.values():
            for returns in games.swapaxes(0, 1):  # against one opponent
                points += (returns[:, None] > returns) + (returns[:, None] == returns) / 2
        return points

    @cached_property
    def _fits(self) -> tuple[Array, Array, Array]:
        """The ratings from all the games, from resampled episodes, and from each seed alone."""
        n_episodes, rng = self._points.shape[-1], np.random.default_rng(0)
        counts = rng.multinomial(n_episodes, np.full(n_episodes, 1 / n_episodes), _RESAMPLES)
        by_episode = self._points.mean(axis=2)
        return (
            bradley_terry(by_episode.sum(axis=2)),
            bradley_terry(np.einsum("ike,re->rik", by_episode, counts)),
            bradley_terry(np.einsum("ikse->sik", self._points)),
        )

    def scores(self) -> dict[str, str]:
        """Each rating in words, best first."""
        return {
            name: f"{x.mean:z.0f}"
            + f" (95% interval {x.low:z.0f} to {x.high:z.0f})" * (name != RANDOM)
            for name, x in self.ratings.items()
        }

    def __repr__(self) -> str:
        width = max(map(len, self.returns))
        lines = [f"ratings, from the same {self._points.shape[-1]:,} episodes for every pairing:"]
        lines += [f"  {name:{width}}  {score}" for name, score in self.scores().items()]
        for side, rows in self.cross_table.items():
            widths = {name: max(len(name), 8) for name in next(iter(rows.values()))}
            lines.append(f"mean return as {side}, against:")
            lines.append(" " * (width + 2) + "".join(f"  {x:>{widths[x]}}" for x in widths))
            for name, row in rows.items():
                cells = (f"  {format_number(row.get(x, math.nan)):>{widths[x]}}" for x in widths)
                lines.append(f"  {name:{width}}" + "".join(cells))
        return "\n".join(map(printable, [*lines, *self.verdict()]))


def bradley_terry(points: Array) -> Array:
    """The likeliest ratings, where entrant i has scored `points[..., i, k]` off entrant k.

    Each pair that has met gets one more draw, which keeps a clean sweep finite.
    """
    points = points + (points + points.swapaxes(-1, -2) > 0) / 2
    games, n = points + points.swapaxes(-1, -2), points.shape[-1]
    ratings = np.zeros(points.shape[:-1])
    for _ in range(_NEWTON_STEPS):
        chances = 1 / (1 + np.exp(ratings[..., None, :] - ratings[..., None]))
        weights = games * chances * (1 - chances)
        # Only differences count, and the 1 holds their mean at 0.
        curvature = np.eye(n) * weights.sum(axis=-1)[..., None] - weights + 1
        slope = (points - games * chances).sum(axis=-1, keepdims=True)
        ratings += np.linalg.solve(curvature, slope)[..., 0].clip(-1, 1)
    return _ELO * ratings
