"""`mirror`: the weights are kept equal to their mirror image, so the policy is symmetric.

Hidden units come in pairs, which change places in the mirror. Reflecting the inputs, the pairs and
the outputs of a network gives its mirror image, which is another set of weights. After each update,
the two are averaged. That is as if a second worker had trained on the mirrored rollout, and it
needs no kernel. The normalisers are pooled with their own images in the same way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from trustclip.backends.cpu import moments as rows
from trustclip.backends.tensors import Array
from trustclip.envs.spaces.actions import holds_reals
from trustclip.envs.spaces.tree import Leaf
from trustclip.envs.stepping.normalize import RunningMoments
from trustclip.errors import UsageError
from trustclip.policies.layers.dense import Dense
from trustclip.policies.layers.join import JoinStates
from trustclip.policies.layers.lstm import LSTM
from trustclip.policies.layers.network import Architecture, Network
from trustclip.settings.mirror import Reflections


class Reflection(NamedTuple):
    """The mirror image of `x` is `signs * x.flat[order]`. A discrete entry counts as one-hot."""

    order: Array
    signs: Array

    @classmethod
    def of_pairs(cls, size: int, distance: int) -> "Reflection":
        """Units change places with those `distance` away. Those left over stay."""
        order = np.arange(size)
        order[: size - size % (2 * distance)] ^= distance
        return cls(order, np.ones(size, np.float32))

    def __call__(self, values: Array) -> Array:
        image: Array = self.signs * values.take(self.order)
        return image

    def then(self, other: "Reflection") -> "Reflection":
        return Reflection(self.order[other.order], other(self.signs))

    def by(self, columns: "Reflection") -> "Reflection":
        """Of a matrix, whose rows reflect as this does."""
        order = self.order[:, None] * len(columns.order) + columns.order
        return Reflection(order, np.outer(self.signs, columns.signs))


def _end_to_end(parts: Sequence[Reflection]) -> Reflection:
    order, signs = np.zeros(0, int), np.zeros(0, np.float32)
    for part in parts:
        order, signs = np.append(order, part.order + len(order)), np.append(signs, part.signs)
    return Reflection(order, signs)


def _declared(leaf: Leaf, name: str, declared: Reflections) -> Reflection:
    """What the setting says of this leaf, if that fits its space."""
    if name not in declared:
        raise UsageError(
            f"mirror does not say how {name!r} reflects: give its order and signs, or {{}} if it "
            "stays as it is"
        )
    counts = [count for _, count in leaf.choices]
    size = sum(counts) or leaf.size
    order = np.array(declared[name].get("order", range(size)))
    signs = np.array(declared[name].get("signs", [1] * size), np.float32)
    if len(order) != size:
        unit = "values" if counts else "entries"
        raise UsageError(f"mirror has {len(order)} entries for {name!r}, which has {size} {unit}")

    bounds = np.repeat([[0.0], [1.0]], size, axis=1)
    if counts:
        owners = np.repeat(np.arange(len(counts)), counts)
        if len(set(zip(owners, owners[order], strict=True))) > len(counts):
            raise UsageError(f"mirror mixes the values of several choices of {name!r}")
    elif isinstance(leaf.space, spaces.Box):
        # With this, rescaled actions reflect as the env's own do.
        bounds = np.array([leaf.space.low.ravel(), leaf.space.high.ravel()], float)
    fits = np.isclose(np.sort(signs * bounds[:, order], axis=0), bounds, atol=0).all(axis=0)
    if not fits.all():
        raise UsageError(
            f"mirror does not keep the range of entry {fits.argmin()} of {name!r}: a sign of -1 "
            "reflects about 0, and entries that change places need bounds that do too"
        )
    return Reflection(order, signs)


class Mirror(NamedTuple):
    """How one symmetry reflects all that goes into a policy's networks, and comes out."""

    observations: Reflection
    states: Reflection
    outputs: Reflection
    reals: Reflection

    @classmethod
    def of(cls, policy: Any, declared: Reflections) -> "Mirror":
        def joined(leaves: Sequence[Leaf]) -> Reflection:
            return _end_to_end([_declared(x, policy.name_of(x), declared) for x in leaves])

        observations, actions = joined(policy.encoder.leaves), policy.codec.leaves
        states = joined(policy.critic_encoder.leaves if policy.critic_encoder else [])
        if size := policy.roster.state_size:
            states = _declared(Leaf((), spaces.Box(-np.inf, np.inf, (size,))), "state", declared)
        return cls(observations, states, joined(actions), joined([*filter(holds_reals, actions)]))


def _independent(mirrors: Sequence[Mirror]) -> list[Mirror]:
    """Without those that follow from earlier ones, as a half turn does from two reflections."""
    kept = list[Mirror]()
    size = len(_end_to_end(mirrors[0]).order)
    implied = [Reflection(np.arange(size), np.ones(size))]
    for mirror in mirrors:
        whole = _end_to_end(mirror)
        if any(np.array_equal(whole, each) for each in implied):
            continue
        if not all(np.array_equal(whole.then(each), each.then(whole)) for each in implied):
            raise UsageError("two mirrors give different images in different orders: leave one out")
        kept.append(mirror)
        implied += [each.then(whole) for each in implied]
    return kept


class Symmetry:
    """Makes a policy's weights and normalisers equal to their images in each of its mirrors."""

    def __init__(self, policy: Any, architecture: Architecture) -> None:
        self._mirrors = _independent([Mirror.of(policy, each) for each in policy.config.mirror])
        self._names = policy.names
        self._of_tensors = [
            _of_tensors(policy, architecture, mirror, distance=1 << number)
            for number, mirror in enumerate(self._mirrors)
        ]

    def averaged(self, weights: dict[str, Array]) -> dict[str, Array]:
        tensors = self._names.from_stored(weights)
        for reflections in self._of_tensors:
            tensors = {name: (x + reflections[name](x)) / 2 for name, x in tensors.items()}
        averaged: dict[str, Array] = self._names.to_stored(tensors)
        return averaged

    def first_weights(self, drawn: dict[str, Array]) -> dict[str, Array]:
        """Averaging shrinks random numbers, so each tensor gets its size back."""
        return {
            name: x * np.float32(np.linalg.norm(drawn[name]) / (np.linalg.norm(x) or 1))
            for name, x in self.averaged(drawn).items()
        }

    def pool(self, name: str, normalizer: RunningMoments) -> None:
        """As if the normaliser of this name had also seen the image of every reading."""
        if name not in Mirror._fields:
            return
        for mirror in self._mirrors:
            _pool(normalizer, getattr(mirror, name))
        if normalizer.judge_trials():  # some columns have started again, each from its own notes
            self.pool(name, normalizer)


def _of_tensors(
    policy: Any, architecture: Architecture, mirror: Mirror, distance: int
) -> dict[str, Reflection]:
    """By the layers' own names and shapes. Each mirror pairs the units at another `distance`."""
    n_state_frames = policy.n_frames if policy.critic_encoder else 1
    views = {
        "inputs": _end_to_end([mirror.observations] * policy.n_frames),
        "states": _end_to_end([mirror.states] * n_state_frames),
    }
    found = {}

    def add(network: Network, outputs: Reflection) -> Reflection:
        """Gives how the last layer's inputs reflect."""
        inputs = features = views[network.view]
        for layer in network.layers:
            features = inputs
            if isinstance(layer, JoinStates):
                inputs = _end_to_end([inputs, views["states"]])
            elif isinstance(layer, Dense):
                is_last = layer is network.layers[-1]
                units = outputs if is_last else Reflection.of_pairs(layer.n_outputs, distance)
                found[f"{layer.name}.weight"], found[f"{layer.name}.bias"] = units.by(inputs), units
                inputs = units
            elif isinstance(layer, LSTM):
                units = Reflection.of_pairs(layer.n_units, distance)
                gates = _end_to_end([units] * 4)
                for part, given in ("ih", inputs), ("hh", units):
                    found[f"{layer.name}.weight_{part}"] = gates.by(given)
                    found[f"{layer.name}.bias_{part}"] = gates
                inputs = units
        return features

    one_number = Reflection.of_pairs(1, distance)
    features = add(architecture.actor, mirror.outputs)
    add(architecture.critic, one_number)
    deviations = mirror.reals.by(features if policy.n_noise_features else one_number)
    return found | {"log_std": deviations._replace(signs=np.abs(deviations.signs))}


def _pool(normalizer: RunningMoments, reflection: Reflection) -> None:
    order, signs = reflection
    image = normalizer.table[:, order]
    for row in rows.MEAN, rows.CONSTANT, slice(rows.FIRST_NOTE, None):
        image[row] *= signs
    image[[rows.LOW, rows.HIGH]] = np.sort(signs * image[[rows.LOW, rows.HIGH]], axis=0)
    # A wild first value would pass to its partner's moments, so the two share their trial.
    normalizer.pool_trials(lambda own: [own, image[:, normalizer.chosen]])
    count, mean, squares = (normalizer.moments + image[: len(normalizer.moments)]) / 2
    squares += count * ((normalizer.mean - image[rows.MEAN]) / 2) ** 2
    normalizer.load(np.stack([count, mean, squares]), normalizer.trial)
