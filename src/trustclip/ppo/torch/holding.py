"""Holds a torch actor still while its critic learns."""

from collections.abc import Callable
from itertools import compress

import numpy as np
import torch
from torch import nn

from trustclip.policies.torch.network import Outputs
from trustclip.ppo.ranks import Ranks


class HeldActor:
    """A copy of every tensor that the actions depend on, to put back after each of Adam's steps.

    A user's module does not say which of its weights are the critic's, so autograd is asked.
    """

    def __init__(self, network: nn.Module, forward: Callable[[], Outputs], ranks: Ranks) -> None:
        """`forward` runs the network on a minibatch."""
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._hold(network.get_parameter("log_std"), *network.buffers())
        trained = [each for each in network.parameters() if each.requires_grad]
        outputs, is_reached = forward().outputs, np.zeros(len(trained))
        if outputs.requires_grad:
            # Random weights, since a plain sum has no gradient where the outputs are centred.
            weights = torch.randn_like(outputs)
            gradients = torch.autograd.grad(outputs, trained, weights, allow_unused=True)
            is_reached[:] = [each is not None and bool(each.any()) for each in gradients]
        ranks.add_up(is_reached)
        self._hold(*compress(trained, is_reached))

    def _hold(self, *tensors: torch.Tensor) -> None:
        self._copies += [(each, each.detach().clone()) for each in tensors]

    def put_back(self) -> None:
        with torch.no_grad():
            for tensor, saved in self._copies:
                tensor.copy_(saved)
