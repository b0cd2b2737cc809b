"""Torch networks that stored runs name, so they must not change."""

import torch


def small(shape, n_outputs):
    layers = [torch.nn.Linear(*shape, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh()]
    layers[0].bias.requires_grad = False
    return torch.nn.Sequential(*layers)
