"""Running statistics in which no single value matters. See `envs/stepping/normalize.py`.

A normaliser is a table, with a column for each number that it normalises, and the rows below.
"""

import math

import numpy as np

from trustclip.backends.cpu.jit import inlined, outlined
from trustclip.backends.tensors import Array

EPSILON, LIMIT = 1e-8, 10.0
WILD = 100.0
"""A value is wild if it is over this many usual sizes from the centre of its column."""
TRIAL_LENGTH = 32

COUNT, MEAN, SQUARES = range(3)  # SQUARES is the sum of squared deviations
ADDED_VARIANCE = 3
IS_CONSTANT, CONSTANT = 4, 5  # whether a reading has had only one value, and which
LOW, HIGH = 6, 7  # the trial's extremes
USUAL_SIZE = 8  # 0 until the trial is judged
N_WILD_STEPS = 9  # of rewards
NEXT_STEP = 10  # the count at which every env has taken another step
N_NOTES, FIRST_NOTE = 11, 12  # the values that the trial has noted
N_ROWS = FIRST_NOTE + TRIAL_LENGTH


@inlined
def add_reading(table: Array, column: int, value: float, n_envs: int) -> None:
    n_notes = int(table[N_NOTES, column])
    if n_notes < TRIAL_LENGTH:
        if table[COUNT, column] < 1.0:
            table[IS_CONSTANT, column], table[CONSTANT, column] = 1.0, value
        elif value != table[CONSTANT, column]:
            table[IS_CONSTANT, column] = 0.0
        _widen(table, column, value)
        if n_notes == 0 or value != table[FIRST_NOTE + n_notes - 1, column]:
            _note(table, column, value, n_envs)
    elif _is_beyond(table, column, value, WILD):
        value = _as_seen(table, column, value)
    _add_sample(table, column, value)


@inlined
def add_reward(table: Array, reward: float, earlier: float, n_envs: int) -> float:
    """Add the return `earlier + reward`, and give the return to go on from."""
    sample = earlier + reward
    if table[N_NOTES, 0] < TRIAL_LENGTH:
        if reward != 0:  # a reward has a size even if it never changes
            _widen(table, 0, reward)
            _note(table, 0, reward, n_envs)
    # A prize that comes again is what the task is about, so each wild reward moves the bound out.
    elif _is_beyond(table, 0, sample, WILD * (1.0 + table[N_WILD_STEPS, 0]) ** 2):
        table[N_WILD_STEPS, 0] += _claim_step(table, 0, n_envs)
        _add_sample(table, 0, _as_seen(table, 0, sample))
        return earlier  # in the return, it would make the rest of its episode wild too
    _add_sample(table, 0, sample)
    return sample


@inlined
def normalise(table: Array, chosen: Array, reading: Array, shown: Array) -> None:
    """Set `shown` to what a network sees. It has learned nothing of a constant column."""
    # With whole rows and no early exit, the loop is vectorised.
    counts, means, squares, added = table[COUNT], table[MEAN], table[SQUARES], table[ADDED_VARIANCE]
    is_constant, constants = table[IS_CONSTANT], table[CONSTANT]
    for at in range(len(means)):
        value, constant = np.float64(reading[at]), constants[at]
        centred = (constant if is_constant[at] != 0 else value) - means[at]
        deviations = centred / math.sqrt(squares[at] / counts[at] + added[at])
        shown[at] = _clipped(deviations) if chosen[at] else value


@inlined
def scale(table: Array, rewards: Array, shown: Array) -> None:
    """Set `shown` to the rewards in deviations of the return, within the limit."""
    spread = _spread(table, 0)
    for env in range(len(rewards)):
        shown[env] = _clipped(rewards[env] / spread)


@inlined
def _clipped(deviations: float) -> float:
    return min(max(deviations, -LIMIT), LIMIT)


@inlined
def _add_sample(table: Array, column: int, value: float) -> None:
    """Welford's update."""
    table[COUNT, column] += 1.0
    share, deviation = 1.0 / table[COUNT, column], value - table[MEAN, column]
    table[MEAN, column] += deviation * share
    table[SQUARES, column] += deviation * deviation * (1.0 - share)


@inlined
def _is_beyond(table: Array, column: int, value: float, n_sizes: float) -> bool:
    distance = abs(value - table[MEAN, column])
    # Nearly every value is settled here, with no division or root.
    if distance * distance * table[COUNT, column] <= n_sizes * n_sizes * table[SQUARES, column]:
        return False
    return bool(distance > n_sizes * max(_spread(table, column), table[USUAL_SIZE, column]))


@inlined
def _as_seen(table: Array, column: int, value: float) -> float:
    """`value` as a network sees it. If such values keep coming, the statistics still follow."""
    mean, spread = table[MEAN, column], _spread(table, column)
    return float(mean + _clipped((value - mean) / spread) * spread)


@inlined
def _spread(table: Array, column: int) -> float:
    return math.sqrt(table[SQUARES, column] / table[COUNT, column] + table[ADDED_VARIANCE, column])


@inlined
def _widen(table: Array, column: int, value: float) -> None:
    if table[N_NOTES, column] == 0:
        table[LOW, column] = table[HIGH, column] = value
    table[LOW, column] = min(table[LOW, column], value)
    table[HIGH, column] = max(table[HIGH, column], value)


@outlined
def _note(table: Array, column: int, value: float, n_envs: int) -> None:
    if _claim_step(table, column, n_envs):
        table[FIRST_NOTE + int(table[N_NOTES, column]), column] = value
        table[N_NOTES, column] += 1.0


@inlined
def _claim_step(table: Array, column: int, n_envs: int) -> float:
    """1 at most once a step, and else 0: all the envs may go wrong in the same step."""
    if table[COUNT, column] < table[NEXT_STEP, column]:
        return 0.0
    table[NEXT_STEP, column] = table[COUNT, column] + n_envs + 0.5  # so the envs take turns
    return 1.0
