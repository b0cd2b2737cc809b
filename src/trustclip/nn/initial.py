"""Random orthogonal matrices.

LAPACK's QR would round differently with the number of BLAS threads, and so change a seed's run.
"""

import math

import numpy as np

from trustclip.backends.tensors import Array

_MOST_GRAM_SCHMIDT_WORK = 512**3  # about a tenth of a second
_ROUNDS = 3


def orthogonal(n_in: int, n_out: int, rng: np.random.Generator) -> Array:
    n_vectors, length = min(n_in, n_out), max(n_in, n_out)
    make = _gram_schmidt if n_vectors**2 * length <= _MOST_GRAM_SCHMIDT_WORK else _scrambled
    basis = make(n_vectors, length, rng)
    return basis if n_in <= n_out else basis.T


def _gram_schmidt(n_vectors: int, length: int, rng: np.random.Generator) -> Array:
    """Uniformly distributed."""
    basis = rng.standard_normal((n_vectors, length))
    for index, vector in enumerate(basis):
        earlier = basis[:index]
        vector -= np.einsum("i,ij->j", np.einsum("ij,j->i", earlier, vector), earlier)
        vector /= math.sqrt(np.square(vector).sum())
    return basis


def _scrambled(n_vectors: int, length: int, rng: np.random.Generator) -> Array:
    """Unit vectors after rounds of random signs and a Fourier transform, which are orthogonal."""
    basis = np.zeros((n_vectors, length))
    basis[np.arange(n_vectors), rng.permutation(length)[:n_vectors]] = 1.0
    n_pairs = (length - 1) // 2
    for _ in range(_ROUNDS):
        basis *= rng.choice([-1.0, 1.0], length)
        spectrum = np.fft.rfft(basis, norm="ortho")
        # Each of these frequencies stands for its mirror image too.
        spectrum[:, 1 : 1 + n_pairs] *= math.sqrt(2)
        basis = np.concatenate([spectrum.real, spectrum.imag[:, 1 : 1 + n_pairs]], axis=1)
    return basis
