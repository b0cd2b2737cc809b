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


def as_torchs(agent):
    named = agent.core.policy.weights().items()
    return {torch_name(name): each if name == "log_std" else each.T for name, each in named}


def lstm_twin(layer):
    twin = torch.nn.LSTM(layer.n_inputs, layer.n_units, dtype=torch.float64)
    for theirs, ours in paired(twin, layer.layers(), "_l0"):
        theirs.data = torch.tensor(ours).double()
    return twin


def torch_name(name):
    """Where a torch policy with no body and one hidden layer keeps a compiled policy's tensor."""
    for network, index in ("actor", 0), ("critic", 1):
        name = name.replace(f"{network}.0", f"hidden.{index}.0")
        name = name.replace(f"{network}.1", f"heads.{index}")
    return name


def paired(theirs, layers, suffix=""):
    """(a torch LSTM's tensor, our view of it)."""
    for name, (weight, bias) in zip(["ih", "hh"], layers, strict=True):
        yield getattr(theirs, f"weight_{name}{suffix}"), weight.T
        yield getattr(theirs, f"bias_{name}{suffix}"), bias
