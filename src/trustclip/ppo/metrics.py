"""What one iteration reports."""

from typing import NamedTuple


class Metrics(NamedTuple):
    """Losses and their statistics are means over the update's minibatches. NaN means not known."""

    iteration: int
    steps: int
    episodes: int
    seconds: float
    steps_per_second: float
    mean_return: float
    """Of the last 100 training episodes, before any normalisation."""
    mean_length: float
    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float
    explained_variance: float
    minibatches: int
    """Fewer than usual when the KL stop ended the update."""
    learning_rate: float
    clip_range: float
    ent_coef: float
