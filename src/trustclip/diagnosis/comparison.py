"""Which of several sides scores best on the same episodes, and how sure that is.

A return is its side's mean, plus what its seed adds, what its episode adds, and a residual. What
an episode adds for all sides alike cancels in a difference. So a difference has two kinds of
error: the seeds of each side, as in Welch's test, and episodes that suit one side more than the
other, as in a paired test. More episodes shrink only the second.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.diagnosis.intervals import RISK, Estimate, Noise, interval, noise_of_mean
from trustclip.errors import UsageError, printable
from trustclip.formatting import format_number


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` gives: each side's `returns`, and the `winner`. Print it for the verdict."""

    returns: dict[str, Array]
    """By name, with shape (seeds, episodes). NaN is an episode that had a bad step."""
    baselines: Collection[str] = ()
    """The names that stand for a function, and not for trained agents."""
    notes: Sequence[str] = ()
    """What the reader should know about how the episodes were played."""

    def __post_init__(self) -> None:
        if self._is_sound.sum() < 2:
            raise UsageError("nothing to compare: nearly every episode had a bad step")

    @property
    def _is_sound(self) -> Array:
        """An episode counts for all or for none."""
        return np.asarray(~np.isnan(np.concatenate([*self.returns.values()])).any(axis=0))

    def _counted(self, name: str) -> Array:
        return self.returns[name][:, self._is_sound]

    @property
    def means(self) -> dict[str, float]:
        """Each side's mean return, best first."""
        means = {name: float(self._counted(name).mean()) for name in self.returns}
        return dict(sorted(means.items(), key=lambda each: -each[1]))

    @property
    def ranking(self) -> list[str]:
        """The sides, best first."""
        return [*self.means]

    def gain(self, name: str, over: str) -> Estimate:
        """One side's mean less another's. 95% of the time, the intervals of all pairs hold."""
        ours, theirs = self._counted(name), self._counted(over)
        with_seeds = [each for each in (ours, theirs) if len(each) > 1]
        of_seeds = [noise_of_mean(each.mean(axis=1)) for each in with_seeds]
        by_episode = ours.mean(axis=0) - theirs.mean(axis=0)
        paired = noise_of_mean(by_episode)
        counted_twice = sum(map(_residual_variance, with_seeds))
        of_episodes = Noise(max(0.0, paired.variance - counted_twice), paired.degrees)
        n_pairs = max(1, math.comb(len(self.returns), 2))  # Bonferroni's correction
        return interval(float(by_episode.mean()), [*of_seeds, of_episodes], RISK / n_pairs)

    @property
    def winner(self) -> str | None:
        """The side that clearly beats every other, or None if the seeds cannot tell."""
        best, *others = self.ranking
        return best if others and all(self.gain(best, each).low > 0 for each in others) else None

    def verdict(self) -> list[str]:
        """Who won, the best side's lead over each other one, and what that is a statement about."""
        best, *others = self.ranking
        if not others:
            return [f"there is nothing to compare {best} with", *self.notes]
        gains = {name: self.gain(best, name) for name in others}
        if close := [name for name, gain in gains.items() if not gain.low > 0]:
            unit = "seeds" if any(len(self.returns[x]) > 1 for x in (best, *close)) else "episodes"
            lines = [f"no winner: these {unit} cannot tell {best} from {' or '.join(close)}"]
        else:
            lines = [f"the winner is {best}"]
        lines += [f"the lead of {best} over {name} is {gain}" for name, gain in gains.items()]
        if len(others) > 1:
            lines.append(f"the intervals are widened for a choice among {len(self.returns)} sides")
        trained = [name for name in self.returns if name not in self.baselines]
        if alone := [name for name in trained if len(self.returns[name]) == 1]:
            lines.append(
                f"with one seed of {' and '.join(alone)}, this is about the trained agents and not "
                "their settings: to compare those, train with --seeds"
            )
        if n_bad := int((~self._is_sound).sum()):
            lines.append(f"{n_bad} episodes had a bad step for some side, and are left out for all")
        return [*lines, *self.notes]

    def scores(self) -> dict[str, str]:
        """Each side's mean and the range of its seeds, in words, best first."""
        words = {name: format_number(mean) for name, mean in self.means.items()}
        for name in words:
            if len(seeds := self._counted(name).mean(axis=1)) > 1:
                low, high = format_number(seeds.min()), format_number(seeds.max())
                words[name] += f" ({len(seeds)} seeds, from {low} to {high})"
        return words

    def __repr__(self) -> str:
        width = max(map(len, self.returns))
        header = f"mean return over the same {self._is_sound.sum():,} episodes:"
        rows = [f"  {name:{width}}  {score}" for name, score in self.scores().items()]
        return "\n".join(map(printable, [header, *rows, *self.verdict()]))


def _residual_variance(returns: Array) -> float:
    """What the residuals add to the variance of a side's mean."""
    n_seeds, n_episodes = returns.shape
    residuals = returns - returns.mean(axis=0)
    residuals -= residuals.mean(axis=1, keepdims=True)
    return float(np.square(residuals).sum() / ((n_seeds - 1) * (n_episodes - 1)) / returns.size)
