"""The CPU loss kernels use raw pointers. Here every array they get touches an unreadable page."""

import itertools
import sys

import numpy as np
import pytest
from guard_pages import guarded
from oracle import ppo_inputs

import trustclip as tc
from trustclip.backends.cpu import backend
from trustclip.backends.ops import EXTRAS_OPS, OPERANDS, RowExtras

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
SHAPES = [*itertools.product([1, 7, 17, 33], [1, 2, 3, 4, 5, 63, 64, 65, 81]), (2, 70_001)]


class GuardedNumpy:
    """NumPy, except that the results and buffers it allocates are guarded too."""

    def __init__(self, before):
        self.before = before

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, *arguments):
        return guarded(np.zeros(*arguments), self.before)

    zeros = empty


@pytest.fixture(params=["after", "before"])
def guard(request, monkeypatch):
    before = request.param == "before"
    monkeypatch.setattr(backend, "np", GuardedNumpy(before))
    return lambda arrays: [guarded(array, before) for array in arrays]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_no_operation_leaves_its_arrays(guard, dtype):
    run = tc.get_backend("cpu").rl_rows
    for shape in SHAPES:
        logits, actions, *rows = ppo_inputs(*shape)
        logits = logits.astype(dtype)
        actions[0], actions[-1] = 0, shape[1] - 1
        table = run(tc.RowOp.LogProbs, logits, actions).table
        elementwise = {
            tc.RowOp.PpoClipGrad: (logits[:, 0], *rows),
            tc.RowOp.MseGrad: (logits[:, 0], rows[0]),
        }
        for op, names in OPERANDS.items():
            operands = elementwise.get(op, (logits, actions, *rows)[: len(names)])
            expected = run(op, *operands, table=table)
            found = run(op, *guard(operands), table=guard([table])[0])
            np.testing.assert_equal(found, expected)
            if op in EXTRAS_OPS:
                extras = [actions % 2 == 0, *rows[::-1]]
                is_slice = op is tc.RowOp.LogProbsGrad
                expected, found = (
                    run(op, *given, table=saved, extras=RowExtras(*more, is_slice=is_slice))
                    for given, (saved, *more) in [
                        (operands, [table, *extras]),
                        (guard(operands), guard([table, *extras])),
                    ]
                )
                np.testing.assert_equal(found, expected)


def test_extras_that_are_too_short_never_reach_a_kernel():
    logits, actions, *rows = ppo_inputs(9, 3)
    run = tc.get_backend("cpu").rl_rows
    for name in "mask", "weights", "ref_log_probs":
        with pytest.raises(ValueError, match=rf"{name} must have shape \(9,\)"):
            run(tc.RowOp.PpoGrad, logits, actions, *rows, extras=RowExtras(**{name: np.ones(8)}))
    with pytest.raises(TypeError, match="takes no extras"):
        run(tc.RowOp.CrossEntropyGrad, logits, actions, extras=RowExtras())


@pytest.mark.parametrize("width", [3, 100])
@pytest.mark.parametrize("action", [-(2**40), -1, 100, 2**40])
def test_a_bad_action_indexes_nothing(guard, width, action):
    logits, actions, _, advantages = ppo_inputs(1, width)
    actions[0] = action
    for loss in tc.PolicyGradientLoss(), tc.DQNLoss():
        with pytest.raises(ValueError, match="is outside"):
            loss.forward(*guard([logits, actions, advantages]))
