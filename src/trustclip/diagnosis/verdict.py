"""How an agent stands against baselines that played the same episodes, and that in words."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Literal, Self, TypeAlias

import numpy as np
from pydantic import BaseModel

from trustclip.agent.evaluation import Evaluation
from trustclip.diagnosis.actors import CONSTANT, RANDOM
from trustclip.diagnosis.intervals import estimate
from trustclip.errors import UsageError
from trustclip.formatting import format_number

Result: TypeAlias = Literal["better", "unclear", "level", "worse"]
_LABELS = {RANDOM: "random play", CONSTANT: "the best constant action"}
_PHRASES: dict[Result, str] = {
    "better": "beats {}",
    "unclear": "is ahead of {} by no more than chance could give",
    "level": "is no better than {}",
    "worse": "is worse than {}",
}
_NEGLIGIBLE = 0.01


def label(name: str) -> str:
    """What a sentence calls a baseline."""
    return _LABELS.get(name, name)


class Standing(BaseModel):
    """A baseline's mean return and the agent's, over the episodes that both played."""

    score: float
    agent: float
    episodes: int
    is_significant: bool
    """Whether the 95% interval of the differences, episode by episode, leaves out 0."""
    action: str = ""
    n_tried: int = 0
    is_idle: bool = False
    """These three are about the constant."""

    @classmethod
    def of(cls, agent: Evaluation, baseline: Evaluation) -> Self:
        """The baseline has played the agent's episodes, or the first of them."""
        ours = agent.by_episode[: len(baseline.is_sound)][baseline.is_sound]
        if not (both := np.isfinite(ours)).any():
            raise UsageError("every episode had a bad step")
        ours, theirs, weights = ours[both], baseline.returns[both], baseline.weights[both]
        gain = estimate((ours - theirs).tolist())
        return cls(
            score=float(np.average(theirs, weights=weights)),
            agent=float(np.average(ours, weights=weights)),
            episodes=len(ours),
            is_significant=gain is not None and (gain.low > 0 or gain.high < 0),
        )

    @property
    def gain(self) -> float:
        return self.agent - self.score


class Verdict(BaseModel):
    """A closing evaluation beside its baselines, and the advice that follows."""

    score: float = 0.0
    episodes: int = 0
    standings: dict[str, Standing] = {}
    left_out: dict[str, str] = {}
    """Why each of the other baselines has no score."""
    advice: list[str] = []

    @property
    def spread(self) -> float:
        """From the lowest score to the highest. It says what is a large difference on this env."""
        return float(np.ptp([0, *(each.gain for each in self.standings.values())]))

    def result(self, name: str) -> Result:
        """An agent that copies a baseline may differ from it very steadily, by next to nothing."""
        standing = self.standings[name]
        size = min(self.spread, max(abs(standing.score), abs(standing.agent)))
        if abs(standing.gain) <= _NEGLIGIBLE * size:
            return "level"
        if standing.gain > 0:
            return "better" if standing.is_significant else "unclear"
        return "worse" if standing.is_significant else "level"

    @property
    def sentence(self) -> str:
        results = {name: self.result(name) for name in _in_order(self.standings)}
        clauses = [
            phrase.format(" and ".join(names))
            for result, phrase in _PHRASES.items()
            if (names := [label(name) for name in results if results[name] == result])
        ]
        beats_some = "better" in results.values()
        sentence = f"The agent {(', but ' if beats_some else ', and ').join(clauses[:2])}"
        sentence += "".join(f", and {clause}" for clause in clauses[2:]) + "."
        if (results.get(RANDOM), results.get(CONSTANT)) == ("better", "level") and not self.advice:
            sentence += " If one action is always best here, there is no more to learn."
        return sentence


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(dict.fromkeys(names), key=lambda name: (name != RANDOM, name != CONSTANT))


def baseline_scores(seeds: Sequence[Verdict]) -> dict[str, float]:
    """Each baseline's mean return, over the seeds that played it."""
    names = _in_order(name for seed in seeds for name in seed.standings)
    return {name: fmean(each.score for each in _standings(seeds, name)) for name in names}


def _standings(seeds: Sequence[Verdict], name: str) -> list[Standing]:
    return [seed.standings[name] for seed in seeds if name in seed.standings]


def describe(seeds: Sequence[Verdict]) -> list[str]:
    """The lines that end a run, or a folder of seeds, and that a report shows."""
    lines = []
    if played := [seed for seed in seeds if seed.standings]:
        figures = [f"the agent {format_number(fmean(seed.score for seed in played))}"]
        figures += [_figure(played, name) for name in baseline_scores(played)]
        lines.append(f"on the same episodes: {'; '.join(figures)}")
    left_out = [f"{what} ({why})" for seed in seeds for what, why in seed.left_out.items()]
    for title, texts in (
        ("left out", left_out),
        ("verdict", [seed.sentence for seed in played]),
        ("advice", [line for seed in seeds for line in seed.advice]),
    ):
        for text, count in Counter(texts).most_common():
            share = f" for {count} of {len(seeds)} seeds" if len(seeds) > 1 else ""
            lines.append(f"{title}{share}: {text}")
    return lines


def _figure(seeds: Sequence[Verdict], name: str) -> str:
    standings = _standings(seeds, name)
    action, *other_actions = {each.action for each in standings}
    n_tried = min(each.n_tried for each in standings)
    words = f"the best of {n_tried} constant actions" if name == CONSTANT else label(name)
    words += f" ({action})" if action and not other_actions else ""
    words += f" {format_number(fmean(each.score for each in standings))}"
    if (episodes := min(each.episodes for each in standings)) < min(x.episodes for x in seeds):
        agent = format_number(fmean(each.agent for each in standings))
        words += f" on {episodes} of them, where the agent has {agent}"
    return words
