"""Chooses among the finalists, and says how sure that is."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from trustclip.diagnosis.intervals import Estimate, estimate
from trustclip.tuning.study import START, Study

Scores = list[float | None]
"""One for each seed, with None for a run that failed."""


def choose(finals: Mapping[int, Scores]) -> int:
    """The trial with the fewest failures, and then the best mean. The start wins a tie."""

    def merit(trial: int) -> tuple[int, float, bool]:
        finished = [score for score in finals[trial] if score is not None]
        return len(finished), float(np.mean(finished or 0.0)), trial == START

    return max(finals, key=merit)


class Verdict(NamedTuple):
    """Which trial won a study, and how it compares with the starting config."""

    winner: int
    finals: dict[int, Scores]
    """Each finalist's scores, on the seeds that chose the winner."""
    scores: Scores
    """The winner's scores, on seeds that chose nothing."""
    start_scores: Scores
    """The starting config's scores, on those same seeds."""

    def save(self, study: Study) -> None:
        """Write it to the study's folder."""
        study.write("verdict", self._asdict() | {"finals": list(self.finals.items())})

    @classmethod
    def of(cls, study: Study) -> Self | None:
        """The latest, which may be from before more trials were added."""
        stored = study.read("verdict")
        return cls(**stored | {"finals": dict(stored["finals"])}) if stored else None

    @property
    def gain(self) -> Estimate | None:
        """The winner's score less the starting config's, over seeds on which both have one."""
        pairs = zip(self.scores, self.start_scores, strict=True)
        return estimate([new - old for new, old in pairs if new is not None and old is not None])

    @property
    def is_better(self) -> bool:
        """Whether the winner fails less often than the start, or clearly scores more."""
        failures, before = self.scores.count(None), self.start_scores.count(None)
        if failures != before:
            return failures < before
        return self.gain is not None and self.gain.low > 0

    def sentences(self) -> list[str]:
        """The verdict in words, as the command prints it."""
        start = _summary("the starting config", self.start_scores)
        if self.winner == START:
            return [start, "no trial is better than the starting config, so that is the winner"]
        judgement = "better" if self.is_better else "no better"
        gain = f": it gains {self.gain}" if self.gain else ""
        return [
            _summary(f"the winner, trial {self.winner},", self.scores),
            start,
            f"on these seeds, the winner is {judgement} than the starting config{gain}",
        ]


def _summary(name: str, scores: Scores) -> str:
    failures, found = scores.count(None), estimate(scores)
    if found is None:
        return f"{name} failed on {failures} of {len(scores)} unseen seeds"
    text = f"{name} scores {found} on {len(scores) - failures} unseen seeds"
    return f"{text}, and failed on {failures} more" if failures else text
