"""Explains one decision: relevance propagation for the MLP, integrated gradients for torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.errors import UsageError, require_extra
from trustclip.nn import MLP, Epsilon
from trustclip.nn.relevance import Rule
from trustclip.policies.base import Policy
from trustclip.policies.mlp import MlpPolicy

_INTEGRATION_STEPS = 32


@dataclass(frozen=True)
class Explanation:
    """`output` = `relevance.sum()` + `absorbed`."""

    relevance: Array
    """One number for each of `feature_names`. Positive numbers speak for the output."""
    feature_names: Sequence[str]
    output: float
    absorbed: float
    """What the biases took. For integrated gradients, the output at an input of zeros."""
    target: str
    method: str
    action: Any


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
        self._of_value, self._part = target == "value", part
        if target not in ("action", "value"):
            raise UsageError(f"target must be 'action' or 'value', not {target!r}")
        # (kind, the network's output columns) of each entry of an action.
        self._entries, start = [], 0
        for kind, size in policy.codec.parts:
            columns = np.arange(start, start := start + size)
            self._entries += [
                (kind, each) for each in ([columns] if kind == "choice" else columns[:, None])
            ]
        if not 0 <= part < len(self._entries):
            raise UsageError(f"part must be from 0 to {len(self._entries) - 1}, not {part}")
        quantity = "mean" if self._entries[part][0] == "reals" else "margin"
        which = f" (entry {part})" if len(self._entries) > 1 else ""
        self.target = "the value" if self._of_value else f"the action's {quantity}{which}"

        given = policy.config.feature_names if feature_names is None else feature_names
        self.feature_names, self._feature_of_input = policy.encoder.features(given)

        self._rule = rule or Epsilon()
        self.method = f"layer-wise relevance propagation, {self._rule}"
        if not isinstance(policy, MlpPolicy):
            if rule is not None:
                raise UsageError("relevance rules apply to the built-in MLP, not to a torch policy")
            require_extra("torch", "Explaining a torch policy", "captum")
            self.method = "integrated gradients (Captum)"

    def of_observation(self, observation: Any, action_mask: Any) -> Explanation:
        policy, normalizer = self._policy, self._policy.observation_normalizer
        encoded = policy.encoded(observation)
        return self(normalizer(encoded) if normalizer else encoded, policy.masks(action_mask))

    def __call__(self, inputs: Array, masks: Array) -> Explanation:
        """`inputs` and `masks` are a batch of one, as the policy reads them."""
        policy, runner, distribution = self._policy, self._runner, self._runner.distribution
        runner.inputs[...], distribution.arrays.masks = inputs, np.array(masks)
        runner.run()
        outputs = distribution.arrays.outputs[0].copy()
        distribution.mask(1)
        distribution.choose(1, 0)
        masked, action = distribution.arrays.outputs[0], distribution.arrays.actions
        contrast = np.ones(1) if self._of_value else self._contrast(outputs, masked, action[0])
        output = float((runner.values if self._of_value else outputs) @ contrast)
        if isinstance(policy, MlpPolicy):
            network = policy.critic if self._of_value else policy.actor
            by_input = self._propagate(network, inputs, contrast, output)
        else:
            by_input = self._integrate(policy, inputs, contrast)
        by_input = by_input.reshape(policy.n_frames, -1).sum(axis=0)
        relevance = np.bincount(self._feature_of_input, by_input)
        absorbed, chosen = output - float(relevance.sum()), policy.codec.each(action)[0]
        return Explanation(
            relevance, self.feature_names, output, absorbed, self.target, self.method, chosen
        )

    def _contrast(self, outputs: Array, masked: Array, action: Array) -> Array:
        """Weights on the outputs that give the explained number.

        Logits can all be shifted freely, so a choice is explained by its logit less the mean of
        the other legal ones. An action that the mask forces has no margin.
        """
        (kind, columns), contrast = self._entries[self._part], np.zeros(len(outputs))
        free, chosen = columns[masked[columns] == outputs[columns]], int(action[self._part])
        if kind == "reals":
            contrast[columns] = 1.0
        elif kind == "bits":
            contrast[free] = 1.0 if chosen else -1.0
        elif len(free) > 1:
            contrast[free] = -1 / (len(free) - 1)
            contrast[columns[chosen]] = 1.0
        return contrast

    def _propagate(self, network: MLP, inputs: Array, contrast: Array, output: float) -> Array:
        network.forward(inputs)
        # The contrast is folded into the last layer, so that every rule ignores a shared shift.
        *layers, (weight, bias) = network.layers()
        layers.append((weight @ contrast[:, None], bias @ contrast[:, None]))
        relevance = np.array([[output]])
        for x, layer in zip(network.layer_inputs()[::-1], layers[::-1], strict=True):
            relevance = self._rule(x, *layer, relevance)
        return relevance

    def _integrate(self, policy: Any, inputs: Array, contrast: Array) -> Array:
        import torch
        from captum.attr import IntegratedGradients

        weights = torch.tensor(contrast, dtype=torch.float32, device=policy.device)

        def explained(batch: torch.Tensor) -> Any:
            outputs, values, _ = policy.network(batch)
            return values if self._of_value else outputs @ weights

        start = policy.network.as_input(policy.as_tensor(inputs))
        shares = IntegratedGradients(explained).attribute(start, n_steps=_INTEGRATION_STEPS)
        return np.array(shares.double().numpy(force=True))
