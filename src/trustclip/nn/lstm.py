"""The LSTM layer of a policy with memory."""

import numpy as np
from numpy.typing import DTypeLike

from trustclip.backends.cpu import lstm
from trustclip.backends.tensors import Array
from trustclip.nn.relevance import STABILISER, Rule


def n_lstm_parameters(n_inputs: int, size: int) -> int:
    return (n_inputs + size + 2) * 4 * size


class LSTM:
    """One layer, as `torch.nn.LSTM`, whose memory can be cleared at any step of any row."""

    def __init__(
        self, n_inputs: int, size: int, home: Array | None = None, dtype: DTypeLike = np.float32
    ) -> None:
        """`home` is a (2, size) array for the parameters and gradients. They start at 0."""
        self.n_inputs, self.size = n_inputs, size
        if home is None:
            home = np.zeros((2, n_lstm_parameters(n_inputs, size)), dtype)
        self.parameters, self.gradients = home

    def layers(self, flat: Array | None = None) -> list[tuple[Array, Array]]:
        """Views of the (weight, bias) for the inputs, and of those for the memory."""
        rows = (self.parameters if flat is None else flat).reshape(-1, 4 * self.size)
        return [(part[:-1], part[-1]) for part in np.split(rows, [self.n_inputs + 1])]

    def forward(self, x: Array, starts: Array, memory: Array) -> tuple[Array, Array]:
        """The (steps, rows, size) outputs, and the (rows, 2 * size) memory after the last step."""
        dtype, grid = self.parameters.dtype, np.shape(starts)
        if np.shape(x) != (*grid, self.n_inputs) or np.shape(memory) != (grid[1], 2 * self.size):
            raise ValueError("x, starts and memory must agree in their steps and rows")
        self._x = np.ascontiguousarray(x, dtype).reshape(-1, self.n_inputs)
        self._starts, memory = (
            np.ascontiguousarray(starts, bool),
            np.array(memory, dtype, order="C"),
        )
        self._kept = np.empty((len(self._x), lstm.KEPT_BLOCKS * self.size), dtype)
        outputs = np.empty((len(self._x), self.size), dtype)
        lstm.lstm_forward(self.parameters, self._x, self._starts, memory, self._kept, outputs)
        return outputs.reshape(*grid, self.size), memory

    def backward(self, grad: Array) -> None:
        """Overwrite `gradients`, given the gradient by the outputs of the last `forward`."""
        dtype, (n_steps, n_rows) = self.parameters.dtype, self._starts.shape
        grad = np.ascontiguousarray(grad, dtype).reshape(len(self._x), self.size)
        workspace = np.empty(lstm.workspace_size(n_steps, n_rows, self.size), dtype)
        lstm.lstm_backward(
            self.parameters, self._x, self._starts, self._kept, grad, self.gradients, workspace
        )

    def propagate_relevance(self, relevance: Array, rule: Rule) -> Array:
        """Share the last output's (rows, size) relevance among all the steps' inputs.

        As in Arras et al. 2017 (arXiv:1706.07206), a gate takes none: it all goes to the signal.
        """
        n_steps, n_rows = self._starts.shape
        kept = self._kept.reshape(n_steps, n_rows, lstm.KEPT_BLOCKS, self.size).astype(float)
        x = self._x.reshape(n_steps, n_rows, self.n_inputs)
        (wx, bx), (wh, bh) = self.layers()
        signal = slice(lstm.CELL * self.size, (lstm.CELL + 1) * self.size)
        weight, bias = np.vstack([wx, wh])[:, signal], (bx + bh)[signal]

        by_step = np.zeros(x.shape)
        for step in reversed(range(n_steps)):
            i, f, g, _, old_h, old_c, _ = kept[step].swapaxes(0, 1)
            c = f * old_c + i * g
            rate = relevance / (c + np.where(c >= 0, STABILISER, -STABILISER))
            shared = rule(np.hstack([x[step], old_h]), weight, bias, rate * i * g)
            by_step[step] = shared[:, : self.n_inputs]
            relevance = shared[:, self.n_inputs :] + rate * f * old_c
        return by_step
