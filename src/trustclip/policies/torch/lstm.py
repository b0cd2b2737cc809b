"""The recurrent body for images. It is a recurrent module like any user's: see `ActorCritic`."""

import torch
from torch import Tensor, nn

from trustclip.policies.limits import BYTES_PER_WEIGHT, refuse_if_too_large
from trustclip.settings.config import PPOConfig


class LstmOverFeatures(nn.Module):
    """Its features are the actor's and the critic's side by side, made as in `CompiledPolicy`."""

    splits_features = True

    def __init__(self, extractor: nn.Module, n_features: int, config: PPOConfig) -> None:
        super().__init__()
        self.extractor, size = extractor, config.lstm_hidden_size
        self.takes_bytes = getattr(extractor, "takes_bytes", False)
        self.needs_hidden_layers = getattr(extractor, "needs_hidden_layers", False)
        n_weights = 4 * size * (n_features + size) * (1 + config.enable_critic_lstm)
        refuse_if_too_large(BYTES_PER_WEIGHT * n_weights, "the networks", "lstm_hidden_size")
        self.cells = nn.ModuleList(
            nn.LSTMCell(n_features, size) for _ in range(1 + config.enable_critic_lstm)
        )
        has_linear = not (config.enable_critic_lstm or config.shared_lstm)
        self.critic_linear = nn.Linear(n_features, size) if has_linear else None
        self.memory_size = 2 * size * len(self.cells)

    def encode(self, observations: Tensor) -> Tensor:
        features: Tensor = self.extractor(observations)
        return features

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        before = iter(memory.chunk(2 * len(self.cells), dim=1))
        after = [cell(features, (next(before), next(before))) for cell in self.cells]
        for_actor = after[0][0]
        if len(after) == 2:
            for_critic = after[1][0]
        else:
            for_critic = self.critic_linear(features) if self.critic_linear else for_actor.detach()
        states = [each for pair in after for each in pair]
        return torch.cat([for_actor, for_critic], dim=1), torch.cat(states, dim=1)
