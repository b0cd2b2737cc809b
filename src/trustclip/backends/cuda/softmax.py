# mypy: disable-error-code="no-untyped-def, no-untyped-call"
"""Reads a program's ROWS rows in tiles of COLUMNS logits. `starts` points at each row's first."""

import triton
import triton.language as tl

_FLOOR = tl.constexpr(-1024.0)  # exp of this is 0, and 0 times this is not NaN


@triton.jit
def floored(z):
    return tl.where(z < _FLOOR, _FLOOR, z)


@triton.jit
def load_tile(starts, column, live, width, column_stride, COMPUTE: tl.constexpr):
    inside = live[:, None] & (column < width)[None, :]
    pointers = starts[:, None] + column[None, :].to(tl.int64) * column_stride
    return tl.load(pointers, mask=inside, other=float("-inf")).to(COMPUTE), inside


@triton.jit
def online_softmax(
    starts, live, width, column_stride, scale,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr, COMPUTE: tl.constexpr,
):  # fmt: skip
    """One pass over the rows. When a tile raises a row's peak, its sums so far are rescaled."""
    peak = tl.full([ROWS], float("-inf"), COMPUTE)
    ties, rest, moment = (
        tl.zeros([ROWS], COMPUTE),
        tl.zeros([ROWS], COMPUTE),
        tl.zeros([ROWS], COMPUTE),
    )
    for start in range(0, SPAN, COLUMNS):
        tile, _ = load_tile(
            starts, start + tl.arange(0, COLUMNS), live, width, column_stride, COMPUTE
        )
        raised = tl.maximum(peak, tl.max(tile, axis=1))
        origin = tl.where(raised == float("-inf"), 0.0, raised)
        shift = floored((peak - origin) * scale)
        shrink = tl.exp(shift)
        moment = shrink * (moment + shift * (ties + rest))
        rest = tl.where(shift == 0.0, rest, shrink * (ties + rest))
        ties = tl.where(shift == 0.0, ties, 0.0)

        z = floored((tile - origin[:, None]) * scale)
        e = tl.exp(z)
        ties += tl.sum((z == 0.0).to(COMPUTE), axis=1)
        rest += tl.sum(tl.where(z == 0.0, 0.0, e), axis=1)
        moment += tl.sum(e * z, axis=1)
        peak = raised
    excess = (ties.to(tl.float64) - 1.0) + rest.to(tl.float64)
    excess = tl.where(ties > 0.0, excess, float("nan"))
    return peak.to(tl.float64), excess, moment.to(tl.float64) / (1.0 + excess)
