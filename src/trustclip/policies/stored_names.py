"""The names of tensors in a checkpoint. They are the same in both engines.

Layers name and shape their tensors as torch does, and a CNN or a module is stored so. An MLP's
checkpoints have names of their own, and weights of shape (inputs, outputs).
"""

from trustclip.backends.tensors import Array
from trustclip.policies.layers.dense import Dense
from trustclip.policies.layers.network import Architecture


class StoredNames:
    """Translates between the layers' tensors and a checkpoint's."""

    def __init__(self, architecture: Architecture, is_mlp: bool) -> None:
        self._to_stored = _mlp_names(architecture) if is_mlp else {}
        self._from_stored = {stored: name for name, stored in self._to_stored.items()}

    def to_stored(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return _translated(arrays, self._to_stored)

    def from_stored(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return _translated(arrays, self._from_stored)


def _translated(arrays: dict[str, Array], names: dict[str, str]) -> dict[str, Array]:
    return {
        names.get(name, name): array.T if name in names else array for name, array in arrays.items()
    }


def _mlp_names(architecture: Architecture) -> dict[str, str]:
    networks = {"actor": architecture.actor, "critic": architecture.critic}
    names = {}
    for part in "weight", "bias":
        names[f"body.critic_linear.{part}"] = f"critic_linear.0.{part}"
        for number, (owner, network) in enumerate(networks.items()):
            names[f"body.cells.{number}.{part}_ih"] = f"{owner}_lstm.0.{part}"
            names[f"body.cells.{number}.{part}_hh"] = f"{owner}_lstm.1.{part}"
            for index, layer in enumerate(each for each in network.head if isinstance(each, Dense)):
                names[f"{layer.name}.{part}"] = f"{owner}.{index}.{part}"
    return names
