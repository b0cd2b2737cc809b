"""Adam (Kingma and Ba 2014) over a flat parameter buffer."""

import math

from trustclip.backends.cpu.training import adam_step
from trustclip.backends.tensors import aligned_zeros
from trustclip.nn.module import Parameterised


class Adam:
    """Updates `module.parameters` from `module.gradients`, as torch's Adam does."""

    def __init__(
        self,
        module: Parameterised,
        learning_rate: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
    ) -> None:
        self.module, self.learning_rate = module, learning_rate
        self.betas, self.epsilon = betas, epsilon
        self.mean = aligned_zeros(module.parameters.size, module.parameters.dtype)
        self.square = aligned_zeros(module.parameters.size, module.parameters.dtype)
        self.steps = 0

    def step(self, max_grad_norm: float = math.inf) -> float:
        """Scale the gradient down to `max_grad_norm` and step. Gives the norm before scaling."""
        (beta1, beta2), steps, module = self.betas, self.steps + 1, self.module
        if not module.parameters.shape == module.gradients.shape == self.mean.shape:
            raise ValueError("the module's parameters are not the ones this optimiser was made for")
        norm: float = adam_step(
            module.parameters,
            module.gradients,
            self.mean,
            self.square,
            self.learning_rate / (1 - beta1**steps),
            math.sqrt(1 - beta2**steps),
            beta1,
            beta2,
            self.epsilon,
            float(max_grad_norm),
        )
        if not math.isfinite(norm):
            raise FloatingPointError("the gradient is not finite; the parameters were left alone")
        self.steps = steps
        return norm
