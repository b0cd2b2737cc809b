# mypy: disable-error-code="no-untyped-def, no-untyped-call"
"""Passes over a program's ROWS rows, in tiles of COLUMNS logits. `starts` points at each row.

Only the LAST tile tests its columns against the width. With an odd width, that test would make
each load a scalar one, even where the rows are aligned.
"""

import triton
import triton.language as tl

_FLOOR = tl.constexpr(-1024.0)  # exp of this is 0, and 0 times this is not NaN


@triton.jit
def floored(z):
    return tl.where(z < _FLOOR, _FLOOR, z)


@triton.jit
def _tanh(x):
    """Triton's own is libdevice's, which its interpreter cannot run."""
    e = tl.exp(-2.0 * tl.abs(x))
    t = tl.where(x < 0.0, e - 1.0, 1.0 - e) / (1.0 + e)
    # Near 0 that difference loses its digits. The series is exact to the type's rounding there.
    reach: tl.constexpr = 0.02 if x.dtype == tl.float64 else 0.25
    s = x * x
    series = 1.0 - s * (945.0 - s * (378.0 - s * (153.0 - s * 62.0))) / 2835.0
    return tl.where(tl.abs(x) < reach, x * series, t)


@triton.jit
def capped(logits, cap, CAPPED: tl.constexpr):
    """The logits under the soft cap, if there is one, and their derivative by the raw ones."""
    by_logits = 1.0
    if CAPPED:
        t = _tanh(logits * (1.0 / cap))
        logits, by_logits = cap * t, 1.0 - t * t
    return logits, by_logits


@triton.jit
def _inside(live, column, width, LAST: tl.constexpr):
    inside = live[:, None]
    if LAST:
        inside = inside & (column < width)[None, :]
    return inside


@triton.jit
def load_tile(
    starts, column, live, width, column_stride, COMPUTE: tl.constexpr, LAST: tl.constexpr
):
    inside = _inside(live, column, width, LAST)
    pointers = starts[:, None] + column[None, :].to(tl.int64) * column_stride
    return tl.load(pointers, mask=inside, other=float("-inf")).to(COMPUTE), inside


@triton.jit
def _add_tile(
    starts, column, live, width, column_stride, scale, cap, peak, ties, rest, moment,
    COMPUTE: tl.constexpr, CAPPED: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    """When a tile raises a row's peak, its sums so far are rescaled."""
    tile, inside = load_tile(starts, column, live, width, column_stride, COMPUTE, LAST)
    if CAPPED:
        tile, _ = capped(tile, cap, CAPPED)
        tile = tl.where(inside, tile, float("-inf"))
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
    return raised, ties, rest, moment + tl.sum(e * z, axis=1)


@triton.jit
def online_softmax(
    starts, live, width, column_stride, scale, cap,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr, COMPUTE: tl.constexpr,
    CAPPED: tl.constexpr,
):  # fmt: skip
    """Each row's PEAK, EXCESS and MEAN, in one pass."""
    peak, nothing = tl.full([ROWS], float("-inf"), COMPUTE), tl.zeros([ROWS], COMPUTE)
    ties, rest, moment, column = nothing, nothing, nothing, tl.arange(0, COLUMNS)
    for start in range(0, SPAN - COLUMNS, COLUMNS):
        peak, ties, rest, moment = _add_tile(
            starts, start + column, live, width, column_stride, scale, cap,
            peak, ties, rest, moment, COMPUTE, CAPPED, False,
        )  # fmt: skip
    peak, ties, rest, moment = _add_tile(
        starts, SPAN - COLUMNS + column, live, width, column_stride, scale, cap,
        peak, ties, rest, moment, COMPUTE, CAPPED, True,
    )  # fmt: skip
    excess = (ties.to(tl.float64) - 1.0) + rest.to(tl.float64)
    excess = tl.where(ties > 0.0, excess, float("nan"))
    return peak.to(tl.float64), excess, moment.to(tl.float64) / (1.0 + excess)


@triton.jit
def _store_tile(
    starts, targets, column, live, silent, width, column_stride,
    scale, cap, peak, base, tilt, chosen, at_action,
    COMPUTE: tl.constexpr, CAPPED: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    # A silent row is never read: its gradient is zero whatever it holds.
    tile, _ = load_tile(starts, column, live & ~silent, width, column_stride, COMPUTE, LAST)
    tile, by_logits = capped(tile, cap, CAPPED)
    z = floored((tile - peak[:, None]) * scale)
    result = tl.exp(z) * (base[:, None] + tilt[:, None] * z) * by_logits
    result = tl.where(column[None, :] == chosen[:, None], at_action[:, None], result)
    tl.store(
        targets[:, None] + column[None, :],
        tl.where(silent[:, None], 0.0, result).to(targets.dtype.element_ty),
        mask=_inside(live, column, width, LAST),
    )


@triton.jit
def store_gradient(
    starts, targets, live, silent, width, column_stride,
    scale, cap, peak, base, tilt, chosen, at_action,
    COLUMNS: tl.constexpr, SPAN: tl.constexpr, COMPUTE: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    """Writes exp(z) * (base + tilt * z) at `targets`, but `at_action` in the column `chosen`."""
    column = tl.arange(0, COLUMNS)
    for start in range(0, SPAN - COLUMNS, COLUMNS):
        _store_tile(
            starts, targets, start + column, live, silent, width, column_stride,
            scale, cap, peak, base, tilt, chosen, at_action, COMPUTE, CAPPED, False,
        )  # fmt: skip
    _store_tile(
        starts, targets, SPAN - COLUMNS + column, live, silent, width, column_stride,
        scale, cap, peak, base, tilt, chosen, at_action, COMPUTE, CAPPED, True,
    )  # fmt: skip
