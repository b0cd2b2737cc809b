"""The passes over the logits of one block of at most LANES rows.

A wide row is vectorised along itself. Narrow rows would leave most lanes idle, so their block is
transposed into `columns`, where each lane is one row:

    source, rows `stride` apart          columns, vectors LANES apart
    row 0:  a0 a1 a2                     column 0:  a0 b0 c0 ...
    row 1:  b0 b1 b2             ->      column 1:  a1 b1 c1 ...
    row 2:  c0 c1 c2                     column 2:  a2 b2 c2 ...

With z = (logit - peak) * scale and e = 2**z, a summary is (peak, sum(e) - 1, sum(e * z), the
taken action's logit), and a gradient is e * (base + tilt * z), but `at_action` in that column.
Its coefficients are (peak, base, tilt, at_action, silent). Silent rows get zeros, whatever they
hold. The rows of `target` are `width` apart, and it may be `source` itself.
"""

from typing import Any

import numpy as np

from trustclip.backends.cpu.jit import inlined
from trustclip.backends.cpu.vectors.memory import (
    TILE,
    load,
    load_columns,
    prefetch,
    store,
    store_columns,
    zeros,
)
from trustclip.backends.cpu.vectors.simd import (
    LANES,
    doubles,
    first_lanes,
    lane,
    largest,
    like,
    total,
    where,
    with_lane,
)
from trustclip.backends.cpu.vectors.vector_math import exp2, exp2_floor

NARROW_WIDTH = 64
COLUMNS_SIZE = NARROW_WIDTH * LANES
# Long float32 sums drift, so they are moved to float64 after this many values.
_SPAN = 64 * LANES
_AHEAD = 1024


@inlined
def to_columns(source: Any, stride: int, rows: int, width: int, columns: Any, step: int) -> None:
    """Transpose up to LANES rows into vectors `step` apart. At least TILE vectors are written."""
    for start in range(0, width, TILE):
        # The last tile overlaps the one before it, since masked moves are slow.
        first = max(0, min(start, width - TILE))
        if width >= TILE:
            tile = load_columns(source + first, stride, rows, TILE)
        else:
            tile = load_columns(source, stride, rows, width)
        for column in range(TILE):
            store(columns + (first + column) * step, tile[column], LANES)


@inlined
def _larger(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


@inlined
def _accumulate(logits: Any, peak: Any, scale: Any, ties: Any, rest: Any, moment: Any) -> Any:
    """Peaks are counted apart: adding their 1 would round away the small probabilities."""
    z = exp2_floor((logits - peak) * scale)
    e = exp2(z)
    at_peak = z == 0.0
    return (
        e,
        ties + where(at_peak, like(e, 1.0), 0.0),
        rest + where(at_peak, 0.0, e),
        moment + e * z,
    )


@inlined
def _gradient(logits: Any, peak: Any, scale: Any, base: Any, tilt: Any) -> Any:
    z = exp2_floor((logits - peak) * scale)
    return exp2(z) * (base + tilt * z)


@inlined
def narrow_summary(columns: Any, width: int, actions: Any, scale: Any, upcoming: Any) -> Any:
    peak = taken = load(columns, LANES)
    chosen = like(peak, actions)
    for column in range(1, width):
        logits = load(columns + column * LANES, LANES)
        peak = _larger(logits, peak)
        taken = where(chosen == column, logits, taken)
    ties = rest = moment = like(peak, 0.0)
    for column in range(width):
        prefetch(upcoming + column * LANES)
        logits = load(columns + column * LANES, LANES)
        _, ties, rest, moment = _accumulate(logits, peak, scale, ties, rest, moment)
    return doubles(peak), doubles(ties - 1.0) + doubles(rest), doubles(moment), doubles(taken)


@inlined
def narrow_gradient(
    columns: Any, target: Any, rows: int, width: int, actions: Any, scale: Any, coefficients: Any
) -> None:
    peaks, bases, tilts, at_actions, silent = coefficients
    peak, base, tilt = like(scale, peaks), like(scale, bases), like(scale, tilts)
    at_action, chosen = like(scale, at_actions), like(scale, actions)
    for column in range(width):
        prefetch(target + (2 * LANES * width + column * LANES))
        gradient = _gradient(load(columns + column * LANES, LANES), peak, scale, base, tilt)
        gradient = where(chosen == column, at_action, gradient)
        store(columns + column * LANES, where(silent, 0.0, gradient), LANES)
    for start in range(0, width, TILE):
        first = max(0, min(start, width - TILE))
        at = columns + first * LANES
        tile = (
            load(at, LANES),
            load(at + LANES, LANES),
            load(at + 2 * LANES, LANES),
            load(at + 3 * LANES, LANES),
        )
        if width >= TILE:
            store_columns(target + first, width, rows, TILE, tile)
        else:
            store_columns(target, width, rows, width, tile)


@inlined
def wide_taken(source: Any, stride: int, rows: int, actions: Any) -> Any:
    taken = doubles(0.0)
    for row in range(rows):
        logit = load(source + (row * stride + np.int64(lane(actions, row))), 1)
        taken = with_lane(taken, row, lane(logit, 0))
    return taken


@inlined
def wide_summary(
    source: Any,
    stride: int,
    target: Any,
    rows: int,
    width: int,
    actions: Any,
    scale: Any,
    keeps_exps: bool,
) -> Any:
    """With `keeps_exps`, this also leaves each e in `target`."""
    taken = wide_taken(source, stride, rows, actions)
    peaks = excesses = moments = doubles(0.0)
    nothing, whole = zeros(source, LANES), width - width % LANES
    in_tail, highest = first_lanes(width - whole), load(source, LANES)
    for column in range(LANES, whole, LANES):
        highest = _larger(load(source + column, LANES), highest)
    for row in range(rows):
        start, out = source + row * stride, target + row * width
        tail = where(in_tail, load(start + whole, width - whole), -np.inf)
        peak = like(tail, largest(_larger(tail, highest)))
        e, ties, rest, moment = _accumulate(tail, peak, scale, nothing, nothing, nothing)
        if keeps_exps:
            store(out + whole, e, width - whole)
        all_rest, all_moment = np.float64(0.0), np.float64(0.0)
        # This pass is bound by arithmetic, so it also finds the next row's peak and fetches more.
        following = start + stride if row + 1 < rows else start
        highest = load(following, LANES)
        for span in range(0, whole, _SPAN):
            for column in range(span, min(span + _SPAN, whole), LANES):
                prefetch(following + (stride + column))
                highest = _larger(load(following + column, LANES), highest)
                logits = load(start + column, LANES)
                e, ties, rest, moment = _accumulate(logits, peak, scale, ties, rest, moment)
                if keeps_exps:
                    prefetch(out + (column + _AHEAD))
                    store(out + column, e, LANES)
            all_rest, all_moment = all_rest + total(rest), all_moment + total(moment)
            rest = moment = nothing
        peaks = with_lane(peaks, row, lane(peak, 0))
        excesses = with_lane(excesses, row, (np.float64(total(ties)) - 1.0) + all_rest)
        moments = with_lane(moments, row, all_moment)
    return peaks, excesses, moments, taken


@inlined
def wide_gradient(
    source: Any,
    stride: int,
    target: Any,
    rows: int,
    width: int,
    actions: Any,
    scale: Any,
    coefficients: Any,
    has_exps: bool,
) -> None:
    peaks, bases, tilts, at_actions, silent = coefficients
    whole = width - width % LANES
    for row in range(rows):
        start, out = source + row * stride, target + row * width
        if lane(silent, row):
            for column in range(0, width, LANES):
                store(out + column, like(scale, 0.0), width - column)
            continue
        peak = like(scale, lane(peaks, row))
        base, tilt = like(scale, lane(bases, row)), like(scale, lane(tilts, row))
        if has_exps:
            for column in range(0, whole, LANES):
                store(out + column, load(out + column, LANES) * base, LANES)
            tail = load(out + whole, width - whole) * base
        else:
            for column in range(0, whole, LANES):
                prefetch(start + (column + _AHEAD))
                prefetch(out + (column + _AHEAD))
                logits = load(start + column, LANES)
                store(out + column, _gradient(logits, peak, scale, base, tilt), LANES)
            tail = _gradient(load(start + whole, width - whole), peak, scale, base, tilt)
        store(out + whole, tail, width - whole)
        store(out + np.int64(lane(actions, row)), like(scale, lane(at_actions, row)), 1)
