"""Torch copies of our networks."""

import numpy as np
import torch

ACTIVATIONS = {
    "tanh": torch.nn.Tanh,
    "relu": torch.nn.ReLU,
    "leaky_relu": torch.nn.LeakyReLU,
    "elu": torch.nn.ELU,
    "gelu": torch.nn.GELU,
}


def randomised(network, seed=0):
    """Give every weight and bias of an MLP a random value."""
    rng = np.random.default_rng(seed)
    for weight, bias in network.layers():
        weight[...] = rng.standard_normal(weight.shape) / np.sqrt(len(weight))
        bias[...] = rng.standard_normal(bias.shape) * 0.3
    return network


def torch_twin(network):
    layers = []
    for weight, bias in network.layers():
        linear = torch.nn.Linear(*weight.shape, dtype=torch.float64)
        linear.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
        layers += [linear, ACTIVATIONS[network.activation]()]
    return torch.nn.Sequential(*layers[:-1])


class TwoNetworks(torch.nn.Module):
    """A float32 copy of the built-in policy."""

    def __init__(self, policy):
        super().__init__()
        self.actor, self.critic = (
            torch_twin(policy.actor).float(),
            torch_twin(policy.critic).float(),
        )

    def forward(self, observations):
        return self.actor(observations), self.critic(observations)
