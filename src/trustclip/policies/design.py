"""Which networks a policy has. This is the one place that reads a stored `policy_kind`."""

from typing import NamedTuple, Self


class Design(NamedTuple):
    """A built-in MLP or CNN, with or without an LSTM, attention, or else a user's module."""

    is_mlp: bool = False
    is_cnn: bool = False
    has_lstm: bool = False
    reads_sets: bool = False

    @classmethod
    def of(cls, kind: str) -> Self:
        """Any other kind is "module", or the "module:function" that makes one."""
        return cls(
            is_mlp=kind in ("mlp", "mlp_lstm"),
            is_cnn=kind in ("cnn", "cnn_lstm"),
            has_lstm=kind in ("mlp_lstm", "cnn_lstm"),
            reads_sets=kind == "attention",
        )

    @property
    def is_built_in(self) -> bool:
        return self.is_mlp or self.is_cnn or self.reads_sets
