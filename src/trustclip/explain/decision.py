"""Explains one decision: by relevance propagation, or on torch by integrated gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.errors import UsageError, require_extra
from trustclip.explain.history import History
from trustclip.explain.rows import by_row
from trustclip.nn import Epsilon
from trustclip.nn.relevance import Rule
from trustclip.policies.base import Policy
from trustclip.policies.compiled import CompiledPolicy
from trustclip.policies.kinds.choice import Choice
from trustclip.policies.layers.base import Batch
from trustclip.policies.layers.network import Passes
from trustclip.policies.layers.trunk import TrunkPasses
from trustclip.policies.masks import require_mask

_INTEGRATION_STEPS, _MOST_ROWS_IN_A_PASS = 32, 256


@dataclass(frozen=True)
class Explanation:
    """What `PPO.explain` gives. `output` = `relevance.sum()` + `absorbed`."""

    relevance: Array
    """One number for each of `feature_names`. Positive numbers speak for the output."""
    feature_names: Sequence[str]
    output: float
    absorbed: float
    """What the biases took. For integrated gradients, the output at a neutral input."""
    target: str
    method: str
    action: Any
    by_step: Array = field(default_factory=lambda: np.zeros((0, 0)), repr=False)
    """`relevance`, with a row for each observation so far, the newest last."""
    by_row: dict[str, Array] = field(default_factory=dict, repr=False)
    """Under attention: for each set, by its entry's name, the relevance of each of its rows."""


class Explainer:
    """Explains the value, or entry `part` of the action that the policy finds likeliest."""

    def __init__(
        self,
        policy: Policy,
        target: str = "action",
        part: int = 0,
        rule: Rule | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> None:
        self._policy, self._runner = policy, policy.runner(1)
        self._passes: Passes | None = None
        self._trunk: TrunkPasses | None = None
        self._of_value = target == "value"
        self.part = part
        if target not in ("action", "value"):
            raise UsageError(f"target must be 'action' or 'value', not {target!r}")
        if self._of_value:
            policy.refuse_values_without_state()
        n_entries = policy.layout.action_size
        if not 0 <= part < n_entries:
            raise UsageError(f"part must be from 0 to {n_entries - 1}, not {part}")
        self._place = next(place for place in policy.layout.places if part < place.actions.stop)
        quantity = self._place.kind.explained
        which = f" (entry {part})" if n_entries > 1 else ""
        self.target = "the value" if self._of_value else f"the action's {quantity}{which}"

        given = policy.config.feature_names if feature_names is None else feature_names
        self.feature_names, self._feature_of_input = policy.encoder.features(given)

        self._rule = rule or Epsilon()
        self.method = f"layer-wise relevance propagation, {self._rule}"
        if not isinstance(policy, CompiledPolicy):
            if rule is not None:
                raise UsageError(
                    "relevance rules apply to the built-in networks, not to a torch policy"
                )
            require_extra("torch", "Explaining a torch policy", "captum")
            self.method = "integrated gradients (Captum)"

    def __call__(self, history: History, each_row: bool = False) -> Explanation:
        """The rows of a set share their features, unless `each_row` is to have its own."""
        policy, runner, distribution = self._policy, self._runner, self._runner.distribution
        if not self._of_value:
            require_mask(policy, history.masks)
        runner.batch.next_memory[...] = history.memory
        distribution.arrays.masks = np.array(history.masks)
        for inputs in history.inputs:
            runner.batch.inputs[...], runner.batch.memory[...] = inputs, runner.batch.next_memory
            runner.run()
        outputs = distribution.arrays.outputs[0].copy()
        distribution.mask(1)
        distribution.choose(1, 0)
        masked, action = distribution.arrays.outputs[0], distribution.arrays.actions
        contrast = (
            np.ones(1) if self._of_value else self._contrast(outputs, masked, action[0], history)
        )
        output = float((runner.values if self._of_value else outputs) @ contrast)
        if isinstance(policy, CompiledPolicy):
            by_input = self._propagate(policy, history, contrast, output)
        else:
            by_input = self._integrate(policy, history, contrast)
        by_step = self._by_step(
            by_input.reshape(len(history.inputs), policy.n_frames, -1), history.length
        )
        found = Explanation(
            relevance=by_step.sum(axis=0),
            feature_names=self.feature_names,
            output=output,
            absorbed=output - float(by_step.sum()),
            target=self.target,
            method=self.method,
            action=policy.codec.each(action)[0],
            by_step=by_step,
        )
        if not (each_row and policy.encoder.sets):
            return found
        shown = history.inputs, by_input.reshape(1, -1)
        names, each, rows = by_row(policy.encoder, self.feature_names, *shown)
        return replace(found, feature_names=names, relevance=each, by_step=each[None], by_row=rows)

    def _by_step(self, by_input: Array, length: int) -> Array:
        """From (steps, frames, inputs) to (observations, features). Stacks of frames overlap."""
        n_steps, n_frames, size = by_input.shape
        totals = np.zeros((max(length, n_steps + n_frames - 1), size))
        for age in range(n_frames):
            totals[len(totals) - age - n_steps :][:n_steps] += by_input[:, -1 - age]
        return np.array([np.bincount(self._feature_of_input, row) for row in totals[-length:]])

    def _contrast(self, outputs: Array, masked: Array, action: Array, history: History) -> Array:
        """Weights on the outputs that give the explained number."""
        place, contrast = self._place, np.zeros(len(outputs))
        entry, is_free = self.part - place.actions.start, (masked == outputs)[place.outputs]
        if (codec := self._policy.codec).pointer and place.kind is Choice:
            is_free &= codec.present(history.inputs)[0, place.masks]
        contrast[place.outputs] = place.kind.contrast(entry, action[self.part], is_free)
        return contrast

    def _propagate(
        self, policy: CompiledPolicy, history: History, contrast: Array, output: float
    ) -> Array:
        network = policy.critic_network if self._of_value else policy.actor_network
        inputs = history.inputs if network.is_recurrent else history.inputs[-1:]
        if self._passes is None or len(self._passes.outputs) < len(inputs):
            batch = Batch(policy, 1, len(inputs))
            self._trunk = TrunkPasses(policy.trunk, batch, batch.inputs) if policy.trunk else None
            self._passes = Passes(network, batch, trunk=self._trunk)
        batch = self._passes.batch
        batch.inputs[: len(inputs)], batch.memory[...] = inputs, history.memory
        batch.n_steps, batch.n_rows, batch.cells[0] = len(inputs), 1, len(inputs) - 1
        if self._trunk:
            self._trunk.forward()
        self._passes.forward()
        relevance = network.relevance(self._passes, contrast, output, self._rule)
        if self._trunk:
            relevance = self._trunk.relevance(relevance, self._rule)
        by_input = np.zeros(history.inputs.shape)
        by_input[-len(inputs) :] = relevance
        return by_input

    def _integrate(self, policy: Any, history: History, contrast: Array) -> Array:
        import torch
        from captum.attr import IntegratedGradients

        from trustclip.policies.torch.network import Past

        weights = torch.tensor(contrast, dtype=torch.float32, device=policy.device)
        memory = torch.tensor(history.memory, device=policy.device)

        def explained(episodes: torch.Tensor) -> Any:
            n_rows, n_steps = episodes.shape[:2]
            starts = torch.zeros(n_steps, n_rows, dtype=torch.bool, device=policy.device)
            past = Past(memory.expand(n_rows, -1), starts)
            found = policy.network(episodes.transpose(0, 1).flatten(0, 1), past=past)
            return (found.values if self._of_value else found.outputs @ weights)[-n_rows:]

        start, neutral = (
            policy.network.as_input(policy.as_tensor(inputs))[None]
            for inputs in (history.inputs, policy.neutral(history.inputs))
        )
        shares = IntegratedGradients(explained).attribute(
            start,
            neutral,
            n_steps=_INTEGRATION_STEPS,
            internal_batch_size=max(1, _MOST_ROWS_IN_A_PASS // len(history.inputs)),
        )
        return np.array(shares.cpu().double().numpy(force=True))
