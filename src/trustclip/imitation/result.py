"""What `agent.imitate` reports."""

from dataclasses import dataclass

from trustclip.backends.tensors import Array


@dataclass(frozen=True)
class Imitation:
    """How the clone's deterministic actions compare with the expert's. None means not known."""

    episodes: int
    steps: int
    held_out_steps: int
    epochs: int
    expert_return: float | None
    error: float | None
    """The root mean square over the real numbers of the held-out actions."""
    training_error: float | None
    accuracy: float | None
    """The share of the held-out choices and bits that are the expert's."""
    training_accuracy: float | None
    deviations: Array
    """Of the noise that each real number now explores with."""
    warmup_steps: int

    def __str__(self) -> str:
        text = (
            f"cloned {self.steps:,} steps of {self.episodes:,} episodes in {self.epochs:,} epochs"
        )
        if self.error is not None:
            text += f"; held-out error {self.error:.3g} (in training {self.training_error:.3g})"
        if self.accuracy is not None:
            text += f"; held-out accuracy {self.accuracy:.1%}"
            text += f" (in training {self.training_accuracy:.1%})"
        if self.expert_return is not None:
            text += f"; the expert's mean return is {self.expert_return:.2f}"
        if self.warmup_steps:
            text += f"; only the critic learns for the next {self.warmup_steps:,} steps"
        return text
