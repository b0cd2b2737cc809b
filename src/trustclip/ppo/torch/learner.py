"""A torch policy's update. The rollout, the losses and Adam all stay on the policy's device."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from trustclip.backends import RowOp, backend_for
from trustclip.backends.tensors import Array, to_numpy
from trustclip.errors import BadValueError, UsageError, diverged
from trustclip.policies.torch.network import Outputs, Past
from trustclip.policies.torch.policy import TorchPolicy, seeded
from trustclip.ppo.adaptive_rate import MeanDivergence, adapted_rate
from trustclip.ppo.learner import ADAM_BETAS, ADAM_EPSILON, Learner, Losses
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Order, Rollout, chunks_in_a_minibatch
from trustclip.ppo.torch.extra_loss import ExtraLoss
from trustclip.ppo.torch.holding import HeldActor

_MOMENTS = {"mean": "exp_avg", "square": "exp_avg_sq", "steps_of": "step"}


class _Minibatch(dict[str, torch.Tensor]):
    """Gives its rows of any column of the rollout, which is moved to the device when first read."""

    def __init__(self, column: Callable[[str], torch.Tensor], rows: torch.Tensor) -> None:
        self._column, self.rows = column, rows

    def __missing__(self, name: str) -> torch.Tensor:
        return self.setdefault(name, self._column(name).index_select(0, self.rows))


class _HostDivergence:
    """The exact KL of a minibatch. The rate needs it on the host, so it is worked out there."""

    def __init__(self, policy: TorchPolicy, rollout: Rollout) -> None:
        n_rows = chunks_in_a_minibatch(rollout, policy.config) * rollout.chunk_rows.shape[1]
        self._policy, self._masks = policy, rollout.rows.masks
        self._distribution = policy.distribution(n_rows)
        self._divergence = MeanDivergence(policy.layout, self._distribution.arrays, rollout)

    def __call__(self, found: Outputs, rows: Array) -> float:
        self._policy.copy_to_host(found, self._distribution)
        self._distribution.arrays.masks = self._masks[rows]
        self._divergence.rows[: len(rows)] = rows
        self._distribution.mask(len(rows))
        self._divergence.run(len(rows))
        return float(self._divergence.mean[0])


class TorchLearner(Learner):
    """Updates a `TorchPolicy` with autograd and torch's Adam."""

    def __init__(self, policy: TorchPolicy, seed: int) -> None:
        """`seed` is that of any random numbers that the module draws."""
        self.policy: TorchPolicy = policy
        self._seed = seed
        self.steps = 0
        # Frozen ones too: Adam skips them for as long as they get no gradient.
        self._parameters = dict(policy.network.named_parameters())
        # Fused Adam is four times as fast, but needs tensors as plain as those of our own layers.
        fused = (policy.design.is_built_in and policy.device.type == "cpu") or None
        self.optimizer = torch.optim.Adam(
            self._parameters.values(), 0.0, ADAM_BETAS, ADAM_EPSILON, fused=fused
        )

    def _run_epochs(self, rollout: Rollout, order: Order, advantages: Array, ranks: Ranks) -> Array:
        config, history, held, extra = self.config, [], None, ExtraLoss(self.policy)
        divergence = _HostDivergence(self.policy, rollout) if self.objective.desired_kl else None
        for batch in self._minibatches(rollout, order, advantages):
            # The seed is the step's number, so a resumed run draws the same numbers.
            with seeded(self._seed + self.steps, self.policy.device), torch.enable_grad():
                if self.holds_actor and held is None:
                    held = HeldActor(self.policy.network, partial(self._outputs, batch), ranks)
                with ranks.diverging_together():
                    found = self._outputs(batch)
                    loss, losses = self._losses(batch, found)
                    if not self.imitates:  # demonstrations have no advantages to show it
                        loss = extra.added_to(loss, batch)
            history.append(torch.stack(losses).detach())
            if config.target_kl and ranks.mean(float(losses.approx_kl)) > self.objective.most_kl:
                break
            if divergence:
                kl = ranks.mean(divergence(found, to_numpy(batch.rows)))
                self.learning_rate = adapted_rate(self.learning_rate, kl, self.objective.desired_kl)
            self.optimizer.param_groups[0]["lr"] = self.learning_rate
            self.optimizer.zero_grad()
            loss.backward()
            if ranks.size > 1:
                self._average_gradients(ranks)
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), config.max_grad_norm)
            self.optimizer.step()
            self.steps += 1
            if held:
                held.put_back()
        if held:  # the KL stop comes after a forward pass, which may have changed a buffer
            held.put_back()
        extra.log(self.numbers)
        if not history:
            return np.zeros((0, len(Losses._fields)))
        return to_numpy(torch.stack(history)).astype(float)

    def _minibatches(
        self, rollout: Rollout, order: Order, advantages: Array
    ) -> Iterator[_Minibatch]:
        """Each one's rows. With memory, `inputs` is its grid of chunks, as `Order` describes it."""

        def moved(array: Array) -> torch.Tensor:
            return torch.as_tensor(array, device=self.policy.device)

        column = cache(lambda name: moved(getattr(rollout.rows, name)))
        chunk_rows, memories = moved(rollout.chunk_rows), moved(rollout.memories).flatten(0, 1)
        rows, chunks, cells, ordered = map(
            moved, (order.rows, order.chunks, order.cells, advantages)
        )
        k = chunks_in_a_minibatch(rollout, self.config)
        for epoch, bounds in enumerate(order.bounds.tolist()):
            for number, (start, stop) in enumerate(pairwise(bounds)):
                if start == stop:  # its chunks hold only idle steps
                    continue
                batch = _Minibatch(column, rows[epoch, start:stop])
                batch["advantages"] = ordered[epoch, start:stop]
                if self.policy.memory_size:
                    its_chunks = chunks[epoch, number * k : (number + 1) * k]
                    grid = _Minibatch(column, chunk_rows[its_chunks].T.flatten())
                    batch["inputs"], batch["states"] = grid["inputs"], grid["states"]
                    batch["starts"] = grid["starts"].view(-1, len(its_chunks))
                    batch["memory"], batch["cells"] = memories[its_chunks], cells[epoch, start:stop]
                yield batch

    def _outputs(self, batch: _Minibatch) -> Outputs:
        policy, inputs = self.policy, batch["inputs"]
        has_two_rows = len(inputs) > 1  # as batch normalisation needs
        policy.network.train(has_two_rows and not policy.stays_in_eval_mode)
        past = Past(batch["memory"], batch["starts"]) if policy.memory_size else None
        observations = inputs.view(-1, *policy.input_shape)
        states = batch["states"] if policy.state_size else None
        found: Outputs = policy.network(observations, self.config.bfloat16, past, states)
        return Outputs(*(each[batch["cells"]] for each in found[:3])) if past else found

    def _losses(self, batch: _Minibatch, found: Outputs) -> tuple[torch.Tensor, Any]:
        """A tensor with the whole loss's gradient, and the `Losses`, as tensors."""
        policy, objective, log_std = self.policy, self.objective, self.policy.network.log_std
        try:
            log_probs, entropies = policy.layout.torch_score(
                found.outputs, batch["actions"], batch["masks"], log_std, found.features
            )
            old_log_probs = log_probs.detach() if objective.imitates else batch["log_probs"]
            operands = log_probs.detach(), old_log_probs, batch["advantages"]
            backend = backend_for(log_probs)
            clip = backend.rl_rows(RowOp.PpoClipGrad, *operands, options=objective.clip)
        except BadValueError as error:
            raise diverged(error) from error
        policy_loss, _, approx_kl, clip_fraction = torch.as_tensor(clip.means).float()

        values, entropy = found.values, entropies.mean()
        if (bound := objective.clip_range_vf) < math.inf:
            values = batch["values"] + (values - batch["values"]).clamp(-bound, bound)
        value_loss = torch.nn.functional.mse_loss(values, batch["returns"])
        surrogate = (log_probs * clip.gradient).sum()
        loss = surrogate - objective.clip.entropy_coef * entropy + objective.vf_coef * value_loss
        figures: Any = policy_loss, value_loss, entropy, approx_kl, clip_fraction
        return loss, Losses(*figures)

    def _average_gradients(self, ranks: Ranks) -> None:
        # Running statistics, such as batch normalisation's, are averaged along with them.
        shared = [each.grad for each in self._parameters.values() if each.grad is not None]
        shared += [each for name, each in self.policy.network.named_buffers() if "running_" in name]
        flat = torch.cat([each.flatten() for each in shared])
        ranks.average(flat)
        for each, values in zip(shared, flat.split([each.numel() for each in shared]), strict=True):
            each.copy_(values.view(each.shape))

    def _weights_are_finite(self) -> bool:
        trained = (each for each in self._parameters.values() if each.requires_grad)
        return bool(torch.stack([each.isfinite().all() for each in trained]).all())

    def snapshot(self) -> Any:
        states = self.policy.network.state_dict(), self.optimizer.state_dict()
        return copy.deepcopy(states), self.steps

    def restore(self, snapshot: Any) -> None:
        (weights, moments), self.steps = snapshot
        self.policy.network.load_state_dict(weights)
        self.optimizer.load_state_dict(copy.deepcopy(moments))  # it would go on to change them

    def save_state(self) -> dict[str, Any]:
        """Torch counts steps for each tensor, since it skips one that got no gradient."""
        states = {name: self.optimizer.state.get(each) for name, each in self._parameters.items()}
        moments = {
            ours: {name: to_numpy(state[theirs]) for name, state in states.items() if state}
            for ours, theirs in _MOMENTS.items()
        }
        stored = {key: self.policy.names.to_stored(each) for key, each in moments.items()}
        return {"steps": self.steps, **stored}

    def load_state(self, state: dict[str, Any]) -> None:
        self.steps = int(state["steps"])
        # The compiled engine has one count of steps for all of an MLP's tensors.
        state = {"steps_of": dict.fromkeys(state["mean"], np.float32(self.steps))} | state
        state = {key: self.policy.names.from_stored(state[key]) for key in _MOMENTS}
        moments = {}
        for index, (name, parameter) in enumerate(self._parameters.items()):
            if name not in state["mean"]:
                continue
            if not state["mean"][name].shape == state["square"][name].shape == parameter.shape:
                raise UsageError(f"the checkpoint's optimiser does not fit the policy's {name}")
            moments[index] = {  # fused Adam reads them in the order of their memory
                theirs: torch.tensor(state[ours][name]).contiguous()
                for ours, theirs in _MOMENTS.items()
            }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
