"""Adam (Kingma and Ba 2014) over a flat parameter buffer."""

import math

from trustclip.backends.cpu.networks.adam import adam_step, squared_norm
from trustclip.backends.tensors import aligned_zeros
from trustclip.nn.module import Module


class Adam:
    """Updates `module.parameters` from `module.gradients`, as torch's Adam does."""

    def __init__(
        self,
        module: Module,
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
        parameters, gradients = self.module.parameters, self.module.gradients
        for array in parameters, gradients:
            if array.shape != self.mean.shape or not array.flags.c_contiguous:
                raise ValueError(
                    "the module's parameters are not the ones this optimiser was made for"
                )
        norm = math.sqrt(squared_norm(gradients))
        if not math.isfinite(norm):
            raise FloatingPointError("the gradient is not finite; the parameters were left alone")
        self.steps += 1
        settings = tuple(map(float, (self.learning_rate, *self.betas, self.epsilon, max_grad_norm)))
        adam_step(parameters, gradients, self.mean, self.square, self.steps, norm, settings)
        return norm
