"""Explains the decisions of whole episodes, and adds them up."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.drivers import Driver
from trustclip.envs.spaces.tree import end_to_end, is_image
from trustclip.envs.stepping.step_limit import StepLimit
from trustclip.errors import UsageError
from trustclip.explain.decision import Explainer
from trustclip.explain.episodes import Decisions
from trustclip.explain.history import History
from trustclip.explain.thinning import Thinned
from trustclip.games.matches import Match
from trustclip.policies.base import Policy
from trustclip.policies.compiled import CompiledPolicy

# Of each episode. A decision costs far more through a CNN, or by integrated gradients.
_MOST_CHEAP, _MOST_COSTLY = 1000, 16
FEWEST_EPISODES, MOST_EPISODES = 5, 100
"""The bounds on a survey's episodes, if the user names no number."""
_ENOUGH_STEPS, _MOST_MOMENTS = 200, 4


class Feature(NamedTuple):
    """An entry of the observation, or a whole image."""

    name: str
    entries: slice
    """Its part of an explanation's `relevance`."""
    columns: Array
    """Its part of an encoded observation."""
    shape: tuple[int, ...] = ()
    """An image's shape. Any other feature has none."""
    is_of_set: bool = False
    """It is one entry of all of a set's rows."""


def features_of(policy: Policy, names: Sequence[str]) -> list[Feature]:
    """`names` has one for each entry."""
    encoder, features = policy.encoder, list[Feature]()
    entry_of_column = encoder.features(None)[1]
    bounds = np.searchsorted(entry_of_column, np.arange(len(names) + 1))
    entries = end_to_end(leaf.row_size if leaf.n_rows else leaf.size for leaf in encoder.leaves)
    for leaf, own, columns in zip(encoder.leaves, entries, encoder.columns, strict=True):
        if leaf.n_rows:
            by_entry = np.arange(columns.start, columns.stop).reshape(leaf.n_rows, -1).T
            features += [
                Feature(names[at], slice(at, at + 1), by_entry[at - own.start], is_of_set=True)
                for at in range(own.start, own.stop)
            ]
        elif is_image(leaf.space) or (encoder.is_box and policy.design.is_cnn):
            pixels = np.arange(columns.start, columns.stop)
            features.append(Feature(leaf.name or "image", own, pixels, leaf.space.shape))
        else:
            features += [
                Feature(names[at], slice(at, at + 1), np.arange(bounds[at], bounds[at + 1]))
                for at in range(own.start, own.stop)
            ]
    return features


def as_planes(values: Array, shape: tuple[int, ...]) -> Array:
    """A flat image as (frames, height, width, channels), with its axes read as the CNN does."""
    image = values.reshape(shape if len(shape) > 2 else (1, *shape))
    image = image if image.shape[-1] < image.shape[-3] else np.moveaxis(image, -3, -1)
    return image.reshape(-1, *image.shape[-3:])


class Moment(NamedTuple):
    """An image that the agent saw, and each pixel's absolute relevance over channels and frames."""

    name: str
    episode: int
    step: int
    action: Any
    frame: Array
    saliency: Array


class Trace(NamedTuple):
    """The explained decisions of one episode."""

    steps: list[int]
    relevance: dict[str, list[float]]
    actions: list[float]
    """The explained entry of each."""


class Survey:
    """Sums over the episodes played."""

    def __init__(self, policy: Policy, explainer: Explainer) -> None:
        self.policy, self.explainer = policy, explainer
        self.features = features_of(policy, explainer.feature_names)
        self._first_entries = [feature.entries.start for feature in self.features]
        self.relevance, self.absorbed = np.zeros(len(self.features)), 0.0
        self._totals, self._counts = np.zeros((2, policy.encoder.size))
        self.episodes = self.steps = 0
        self.first_episode = Trace([], {feature.name: [] for feature in self.features}, [])
        self._images = [(each, Thinned(8 * _MOST_MOMENTS)) for each in self.features if each.shape]

    def add(self, decisions: Decisions) -> None:
        is_cheap = isinstance(self.policy, CompiledPolicy) and not self.policy.trunk
        chosen, length = Thinned(_MOST_CHEAP if is_cheap else _MOST_COSTLY), 0
        for decision in decisions:
            self._totals += (newest := self._newest(decision))
            self._counts += self.policy.encoder.holds_readings(newest[None])[0]
            chosen.offer((length, decision))
            length += 1
        if decisions.round.n_cut:
            warnings.warn(f"an episode was cut after {length:,} steps", stacklevel=4)
        for step, decision in chosen.kept:
            self._explain(step, decision, weight=length / len(chosen.kept))
        self.episodes, self.steps = self.episodes + 1, self.steps + length

    def mean_of(self, feature: Feature) -> Array:
        """For each of its columns, as the networks read it."""
        totals, counts = self._totals[feature.columns], self._counts[feature.columns]
        means: Array = totals.sum() / max(counts.sum(), 1) if feature.is_of_set else totals / counts
        return means

    def _newest(self, decision: History) -> Array:
        newest: Array = decision.inputs[-1, -self.policy.encoder.size :]
        return newest

    def _explain(self, step: int, decision: History, weight: float) -> None:
        found = self.explainer(decision)
        self.relevance += weight * np.add.reduceat(np.abs(found.relevance), self._first_entries)
        self.absorbed += weight * abs(found.absorbed)
        entries = [np.ravel(leaf.pick(found.action)) for leaf in self.policy.codec.leaves]
        action = np.concatenate(entries)[self.explainer.part].item()
        if not self.steps:
            self.first_episode.steps.append(step)
            self.first_episode.actions.append(action)
            signed = np.add.reduceat(found.relevance, self._first_entries).tolist()
            for values, value in zip(self.first_episode.relevance.values(), signed, strict=True):
                values.append(value)
        for image, moments in self._images:
            frame = as_planes(self._newest(decision)[image.columns], image.shape)[-1]
            saliency = np.abs(as_planes(found.relevance[image.entries], image.shape)).sum((0, 3))
            moments.offer(Moment(image.name, self.episodes, step, action, frame, saliency))

    def moments(self) -> list[Moment]:
        """From the middle of each of a few equal stretches."""
        return [
            each.kept[stretch[len(stretch) // 2]]
            for _, each in self._images
            for stretch in np.array_split(np.arange(len(each.kept)), _MOST_MOMENTS)
            if len(stretch)
        ]


def survey(
    policy: Policy,
    driver: Driver,
    explainer: Explainer,
    episodes: int | None,
    step_limit: StepLimit,
    match: Match,
) -> Survey:
    found = Survey(policy, explainer)
    for seed in range(episodes or MOST_EPISODES):
        found.add(Decisions(policy, driver, seed, step_limit, match))
        if not episodes and found.episodes >= FEWEST_EPISODES and found.steps >= _ENOUGH_STEPS:
            break
    if not found.steps:
        raise UsageError("the agent never had a turn, so there is nothing to explain")
    return found
