"""The terms that a user's module adds to the objective, in its method `extra_loss(batch)`."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

import torch

from trustclip.envs.checks import shown
from trustclip.envs.stepping.numbers import Numbers
from trustclip.errors import UsageError
from trustclip.policies.torch.policy import TorchPolicy


class LossBatch:
    """A minibatch, with a row for each step. Its tensors are copies, made when first read."""

    def __init__(self, policy: TorchPolicy, columns: Mapping[str, torch.Tensor]) -> None:
        self._policy, self._columns = policy, columns

    @cached_property
    def observations(self) -> torch.Tensor:
        """As the module's `forward` takes them."""
        policy, inputs = self._policy, self._columns["inputs"]
        rows = inputs[self._columns["cells"]] if policy.memory_size else inputs.clone()
        return policy.network.as_input(rows.view(-1, *policy.input_shape))

    @cached_property
    def actions(self) -> torch.Tensor:
        """A lone choice's indices, or else a float column for each choice, bit and real number."""
        actions = self._columns["actions"]
        return actions[:, 0].long() if self._policy.codec.is_lone_choice else actions.clone()

    @cached_property
    def advantages(self) -> torch.Tensor:
        """As the clipped loss takes them, so standardised unless that is turned off."""
        return self._columns["advantages"].clone()

    @cached_property
    def returns(self) -> torch.Tensor:
        return self._columns["returns"].clone()


class ExtraLoss:
    """Adds a module's terms to each loss of one update, and logs their means."""

    def __init__(self, policy: TorchPolicy) -> None:
        self._policy, self._method = policy, getattr(policy.network.body, "extra_loss", None)
        self._history: dict[str, list[torch.Tensor]] = defaultdict(list)

    def added_to(self, loss: torch.Tensor, columns: Mapping[str, torch.Tensor]) -> torch.Tensor:
        if self._method is None:
            return loss
        terms = self._method(LossBatch(self._policy, columns))
        if not isinstance(terms, Mapping) or not all(isinstance(name, str) for name in terms):
            raise UsageError(
                f"extra_loss must give a dict from names to scalar tensors, not {shown(terms)}"
            )
        for name, term in terms.items():
            if not (isinstance(term, torch.Tensor) and term.numel() == 1):
                found = f"shape {tuple(term.shape)}" if torch.is_tensor(term) else shown(term)
                raise UsageError(
                    f"extra_loss gave {found} for {name!r}: give one number as a tensor, such as "
                    "the mean over the rows, and do not call item() on it"
                )
            if not term.isfinite() and loss.isfinite():
                raise FloatingPointError(f"extra_loss gave {term.item()} for {name!r}")
            loss = loss + term.reshape(())
            self._history[name].append(term.detach().float().reshape(()))
        return loss

    def log(self, numbers: Numbers) -> None:
        for name, terms in self._history.items():
            numbers.average(f"loss/{name}", float(torch.stack(terms).mean()), len(terms))
