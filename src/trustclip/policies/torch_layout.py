"""A CNN is stored as torch's module has it, so that either engine opens the other's checkpoints."""

from trustclip.backends.tensors import Array
from trustclip.policies.layers.dense import Dense

_CELLS = {"actor_lstm": "body.cells.0", "critic_lstm": "body.cells.1"}


def as_torch_has_them(arrays: dict[str, Array], heads: tuple[Dense, Dense]) -> dict[str, Array]:
    """The compiled engine's arrays, with the names and shapes of `ActorCritic`'s.

    Their order is that of its parameters too, which is all that format version 1 knew them by.
    """
    n_hidden = {head.name: len(head.sizes) - 2 for head in heads}
    body, hidden, last = {"log_std": arrays["log_std"]}, {}, {}
    for name, array in arrays.items():
        if name.startswith("body."):  # a CNN names its own
            body[name] = array
        elif name != "log_std":
            owner, layer, part = name.split(".")
            network = int(owner == "critic")
            if owner in _CELLS:
                body[f"{_CELLS[owner]}.{part}_{'ih' if layer == '0' else 'hh'}"] = array.T
            elif owner == "critic_linear":
                body[f"body.critic_linear.{part}"] = array.T
            elif int(layer) < n_hidden[owner]:  # activations take the odd places
                hidden[f"hidden.{network}.{2 * int(layer)}.{part}"] = array.T
            else:
                last[f"heads.{network}.{part}"] = array.T
    return body | hidden | last
