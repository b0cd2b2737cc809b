"""Small networks with explicit backward passes, on NumPy arrays."""

from trustclip.nn.adam import Adam
from trustclip.nn.layers import MLP, Linear, ReLU, Tanh
from trustclip.nn.module import Module, Sequential
from trustclip.nn.relevance import AlphaBeta, Epsilon, Gamma

__all__ = [
    "MLP",
    "Adam",
    "AlphaBeta",
    "Epsilon",
    "Gamma",
    "Linear",
    "Module",
    "ReLU",
    "Sequential",
    "Tanh",
]
