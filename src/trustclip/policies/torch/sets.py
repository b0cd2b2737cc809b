"""`policy="attention"`: a torch policy that reads sets, and takes any number of rows.

The rollout holds observations as they were encoded, since normalised padding would be no padding.
So the network normalises, with statistics that it takes up between iterations.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trustclip.backends.tensors import Array
from trustclip.envs.checks import MASK
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.sets import Room, refuse_too_many, split_rows, with_room
from trustclip.envs.spaces.tree import Leaf
from trustclip.envs.stepping.normalize import ObservationNormalizer, RunningMoments
from trustclip.errors import UsageError
from trustclip.policies.architecture import Architect
from trustclip.policies.base import Policy, PolicySpec
from trustclip.policies.layers.base import TorchBatch
from trustclip.policies.torch.attention import WIDTH, PointerHead, Rows, Seen, SetReader
from trustclip.policies.torch.network import ActorCritic, Outputs, Past, precision, through
from trustclip.policies.torch.policy import TorchPolicy

_SIZES_KEPT = 64
_FLOATS_IN_A_PASS = 32 * WIDTH  # for each row, with their gradients


class SetView(NamedTuple):
    """Where the plain entries and the sets are in what one network is shown."""

    plain: Array
    is_continuous: Array
    """For each of those columns."""
    sets: list[tuple[Leaf, slice]]

    @classmethod
    def of(cls, encoder: ObservationEncoder, has_pointer: bool) -> "SetView":
        """A pointer's mask is no input: it has the rows' order and their number."""
        is_plain = [
            not (leaf.n_rows or (has_pointer and leaf.path[:1] == (MASK,)))
            for leaf in encoder.leaves
        ]
        plain = np.flatnonzero(np.repeat(is_plain, encoder.sizes))
        return cls(plain, encoder.continuous[plain], encoder.sets)

    def reader(self, normalises: bool) -> SetReader:
        return SetReader(len(self.plain), [leaf.row_size for leaf, _ in self.sets], normalises)

    def split(self, encoded: Tensor) -> Seen:
        """Padding that the whole batch has is dropped, so that it costs nothing."""
        sets = []
        for leaf, columns in self.sets:
            rows = encoded[:, columns].unflatten(1, (leaf.n_rows, -1))
            values, is_present = rows_of(leaf, rows)
            longest = max(int(is_present.any(0).sum()), 1)
            sets.append(Rows(values[:, :longest], is_present[:, :longest]))
        return Seen(encoded[:, self.plain], sets)

    def readings(self, encoded: Array) -> Iterator[Array]:
        """The plain entries, and then each set's rows that are present."""
        yield encoded[:, self.plain]
        for leaf, columns in self.sets:
            rows, is_present = split_rows(leaf, encoded[:, columns])
            yield rows[is_present]


def rows_of(leaf: Leaf, rows: Tensor) -> Rows:
    """`split_rows` on torch, for (batch, rows, entries)."""
    if leaf.is_sequence:
        return Rows(rows[..., :-1], rows[..., -1] != 0)
    places = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    return Rows(rows, places <= ((rows.abs().sum(2) != 0) * places).amax(1, keepdim=True))


class SetActorCritic(ActorCritic):
    """Its `body` has a reader for each view. Without states, the critic shares the actor's."""

    def __init__(self, policy: "SetPolicy", architect: Architect) -> None:
        config, codec = policy.config, policy.codec
        readers = [view.reader(config.normalizes_observations) for view in policy.views]
        super().__init__(nn.ModuleList(readers))
        self._views, self._has_own_view = policy.views, policy.critic_encoder is not None
        n_features, n_outputs = readers[0].n_features, policy.layout.n_outputs
        self.pointer = PointerHead(readers[0].n_pooled) if codec.pointer else None
        if codec.pointer:
            paths = [leaf.path for leaf, _ in self._views[0].sets]
            self._pointed_set = paths.index(codec.pointer.rows.path)
            self._first_logit = policy.layout.places[codec.pointer_part].outputs.start
            n_outputs -= codec.pointer.rows.n_rows
        self._n_logits = policy.layout.n_outputs - n_outputs
        for_critic = sum(reader.n_features for reader in readers[self._has_own_view :])
        self.build(policy, architect.on_sets(n_features, for_critic, n_outputs))

    def forward(
        self,
        observations: Tensor,
        bfloat16: bool = False,
        past: Past | None = None,
        states: Tensor | None = None,
    ) -> Outputs:
        shown = [observations] if states is None else [observations, states]
        return self.read([*map(SetView.split, self._views, shown)], bfloat16)

    def read(self, views: list[Seen], bfloat16: bool = False, is_padded: bool = False) -> Outputs:
        """If it `is_padded`, the pointer's set has a row for each action.

        Without the view that the critic needs, the values are 0.
        """
        with precision(views[0].plain, bfloat16):
            found = [reader(seen) for reader, seen in zip(self.body, views, strict=False)]  # type: ignore[call-overload]
        pooled, batch = [each.float() for each, _ in found], TorchBatch(self._of_layers, None)
        features = through(self._actor.head[:-1], batch, pooled[0])
        outputs = through(self._actor.head[-1:], batch, features)
        if self.pointer:
            tokens, rows = found[0][1][self._pointed_set], views[0].sets[self._pointed_set]
            width = tokens.shape[1] if is_padded else self._n_logits
            logits = self.pointer(tokens.float(), rows.is_present, pooled[0], width)
            around = outputs[:, : self._first_logit], logits, outputs[:, self._first_logit :]
            outputs = torch.cat(around, dim=1) if self._actor.head else logits
        values = outputs.new_zeros(outputs.shape[0])
        if len(views) == len(self._views):
            for_critic = torch.cat(pooled[self._has_own_view :], dim=1)
            values = through(self._critic.head, batch, for_critic)[:, 0]
        return Outputs(outputs, values, features.detach())


class SetPolicy(TorchPolicy):
    """Its arrays have room for a fixed number of rows. For another number, it has a twin."""

    network: SetActorCritic

    def __init__(self, spec: PolicySpec, seed: int | None, remake: Callable[..., Any]) -> None:
        """`remake` gives a blank policy like this one, for other spaces."""
        super().__init__(spec, None, spec.config.device, seed)
        self._remake = remake
        self._twin = lru_cache(_SIZES_KEPT)(self._new_twin)
        self._of_readings: dict[str, ObservationNormalizer] = {}
        for role, view in zip(("actor", "critic"), self.views, strict=False):
            chosen = [view.is_continuous, *(np.ones(leaf.row_size, bool) for leaf, _ in view.sets)]
            for at, each in enumerate(chosen if self.config.normalizes_observations else ()):
                normalizer = ObservationNormalizer(each, self.config.norm_epsilon)
                self._of_readings[f"{role}_{at}"] = normalizer

    def _built_in(self, architect: Architect) -> ActorCritic:
        has_pointer = self.codec.pointer is not None
        self.views = [SetView.of(self.encoder, has_pointer)]
        if self.critic_encoder:
            self.views.append(SetView.of(self.critic_encoder, has_pointer))
        elif size := self.state_size:
            self.views.append(SetView(np.arange(size), np.ones(size, bool), []))
        if not any(view.sets for view in self.views):
            raise UsageError(
                "attention needs a set: a Sequence of a Box, or a two-dimensional Box, not "
                f"{self.observation_space}"
            )
        return SetActorCritic(self, architect)

    @property
    def normalizers(self) -> dict[str, RunningMoments]:
        return {**super().normalizers, **self._of_readings}

    def readings(self, inputs: Array, states: Array) -> list[tuple[ObservationNormalizer, Array]]:
        views = zip(self.views, (inputs, states), strict=False)
        readings = (each for view, shown in views if len(shown) for each in view.readings(shown))
        return list(zip(self._of_readings.values(), readings, strict=False))

    def take_up_statistics(self) -> None:
        scalers = [each for reader in self.network.body.children() for each in reader.scalers]  # type: ignore[union-attr]
        for normalizer, scaler in zip(self._of_readings.values(), scalers, strict=False):
            has_seen = normalizer.chosen & (normalizer.moments[0] >= 1)
            scale = np.where(normalizer.is_constant, 0, 1 / normalizer.spread)
            scaler.mean.copy_(torch.tensor(np.where(has_seen, normalizer.mean, 0)))
            scaler.scale.copy_(torch.tensor(np.where(has_seen, scale, 1)))
            scaler.is_fitted.fill_(bool((normalizer.moments[0] >= 1).any()))

    def neutral(self, inputs: Array) -> Array:
        [view, *_], reader = self.views, next(self.network.body.children())
        means = [getattr(each, "mean", torch.zeros(1)).numpy(force=True) for each in reader.scalers]  # type: ignore[union-attr]
        neutral = inputs.copy()
        neutral[:, view.plain] = means[0]
        for (leaf, columns), mean in zip(view.sets, means[1:], strict=True):
            rows, is_present = split_rows(leaf, neutral[:, columns])
            rows[is_present] = mean
        return neutral

    def activation_bytes(self) -> int:
        """Of a `Sequence`, only the rows that it turns out to have are read."""
        sets = [leaf for view in self.views for leaf, _ in view.sets if not leaf.is_sequence]
        return 4 * _FLOATS_IN_A_PASS * sum(leaf.n_rows for leaf in sets)

    def with_room(self, room: Room) -> Policy:
        own = self.training_encoder.room
        if (room := {path: room.get(path, own[path]) for path in own}) == own:
            return self
        refuse_too_many(max(room.values()))
        twin = self._twin(*room.items())
        twin.config, twin.masked = self.config, self.masked
        return twin

    def _new_twin(self, *room: tuple[tuple[Any, ...], int]) -> Policy:
        """It shares the tensors and the normalisers, so it follows this one's training."""
        pointer = self.codec.pointer
        spaces = with_room(self.observation_space, self.codec.space, pointer, dict(room))
        twin: SetPolicy = self._remake(*spaces, self.config, None, None, self.roster)
        twin.network.load_state_dict(self.network.state_dict(), assign=True)
        twin._of_readings, twin.reward_normalizer = self._of_readings, self.reward_normalizer
        return twin
