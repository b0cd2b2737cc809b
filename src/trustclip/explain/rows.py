"""Spreads the explanation of a decision on sets over their rows."""

from collections.abc import Sequence

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.sets import split_rows


def by_row(
    encoder: ObservationEncoder, names: Sequence[str], inputs: Array, shares: Array
) -> tuple[list[str], Array, dict[str, Array]]:
    """The name and relevance of each entry of the observation, and each set's rows' relevance.

    `names` are the encoder's features. `inputs` and their `shares` are batches of one.
    """
    feature_of, all_names, relevance, rows = encoder.features(None)[1], list[str](), [], {}
    for leaf, columns in zip(encoder.leaves, encoder.columns, strict=True):
        features = feature_of[columns]
        own = names[features[0] : features[-1] + 1]
        if not leaf.n_rows:
            all_names += own
            relevance.append(np.bincount(features - features[0], shares[0, columns]))
            continue
        [table], _ = split_rows(leaf, shares[:, columns])
        if leaf.is_sequence:
            table = table[split_rows(leaf, inputs[:, columns])[1][0]]
        all_names += [_in_row(name, row) for row in range(len(table)) for name in own]
        relevance.append(table.ravel())
        rows[leaf.name or "observation"] = table.sum(axis=1)
    return all_names, np.concatenate(relevance), rows


def _in_row(name: str, row: int) -> str:
    return name.replace("[:, ", f"[{row}, ") if "[:, " in name else f"{name}[{row}]"
