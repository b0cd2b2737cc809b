"""What is particular to the CPU: threads, other processors, large gradients and imports."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
import torch
from oracle import differentiate, ppo_inputs, relative_error
from processes import python

import trustclip as tc

DIGEST = """
import hashlib, numpy as np, trustclip as tc
rng = np.random.default_rng(0)
for n, k in (70_001, 3), (1_001, 2_000):
    logits, actions = rng.standard_normal((n, k), "f4"), rng.integers(k, size=n)
    old = tc.log_probs(logits, actions) + rng.standard_normal(n, "f4") / 4
    loss = tc.PPOClippedLoss()
    value = loss.forward(logits, actions, old, rng.standard_normal(n, "f4"), 0.2)
    print(value, loss.stats, hashlib.sha1(loss.backward()).hexdigest())
"""


def test_results_do_not_depend_on_the_number_of_threads():
    assert python(DIGEST, NUMBA_NUM_THREADS="1") == python(DIGEST, NUMBA_NUM_THREADS="3")


@pytest.mark.parametrize(("n_rows", "width"), [(70_001, 3), (1_001, 2_000)])
def test_threaded_sizes_match_autograd_from_several_host_threads(n_rows, width):
    def error(seed):
        inputs, loss = ppo_inputs(n_rows, width, seed=seed), tc.PPOClippedLoss()
        value, gradient = differentiate(oracle.ppo, *inputs, 0.2)
        assert loss.forward(*inputs, 0.2) == pytest.approx(value, abs=1e-6)
        return relative_error(loss.backward(), gradient)

    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(error, range(3))) <= 1e-5


def test_a_forked_child_can_use_threads():
    code = f"{DIGEST}\nimport os\nif os.fork() == 0:\n exec({DIGEST!r})\nelse:\n os.wait()"
    lines = python(code, PYTHONUNBUFFERED="1").splitlines()
    assert len(lines) == 4
    assert lines[:2] == lines[2:]


def test_the_losses_need_only_numpy_and_numba():
    blocked = "torch", "triton", "gymnasium", "pydantic", "scipy"
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import trustclip as tc\n"
    assert python(code + "print(tc.MSELoss().forward([1, 3], [0, 0]))").strip() == "5.0"
    loaded = python(f"import sys, trustclip; print(set({blocked}) & set(sys.modules))")
    assert loaded.strip() == "set()"


def test_a_large_gradient_is_read_only_and_never_overwritten():
    logits, actions, *_ = ppo_inputs(1100, 2000)
    loss = tc.CrossEntropyLoss()
    loss.forward(logits, actions)
    view = loss.backward()[3]
    expected = view.copy()
    with pytest.raises(ValueError, match="read-only"):
        view *= 2
    for _ in range(2):  # the second round reuses the buffer of the first, which nobody holds
        loss.forward(logits * 2, actions)
    np.testing.assert_array_equal(view, expected)
    reference = differentiate(oracle.cross_entropy, logits * 2, actions)[1]
    assert relative_error(loss.backward(), reference) <= 1e-5


def test_a_large_tensor_gradient_that_was_changed_is_not_given_again():
    logits, actions, *_ = map(torch.from_numpy, ppo_inputs(1100, 2000))
    loss = tc.CrossEntropyLoss()
    with torch.inference_mode():
        loss.forward(logits, actions)
    assert loss.backward() is loss.backward()
    loss.backward().mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_odd_arrays_are_read_correctly():
    logits, actions, old, advantages = ppo_inputs(20, 70)
    loss = tc.PPOClippedLoss()
    expected = loss.forward(logits, actions, old, advantages, 0.2)
    frozen = logits.copy()
    frozen.flags.writeable = False
    for same in logits.astype(">f4"), frozen, logits.tolist():
        found = loss.forward(same, actions.astype(np.uint8), old.astype(">f8"), advantages, 0.2)
        assert found == pytest.approx(expected, abs=1e-6)
    backwards = [each[::-1] for each in (logits, actions, old, advantages)]
    assert loss.forward(*backwards, 0.2) == pytest.approx(expected, abs=1e-12)
    repeated = np.broadcast_to(logits[0], logits.shape)
    np.testing.assert_array_equal(
        tc.log_probs(repeated, actions), tc.log_probs(repeated.copy(), actions)
    )
    with pytest.raises(ValueError, match="actions must hold real numbers"):
        tc.log_probs(logits, actions.astype(str))
    with pytest.raises(ValueError, match="logits is not a rectangular array"):
        tc.log_probs([[1.0, 2.0], [1.0]], [0, 0])


def test_mixed_devices_and_unknown_backends_are_refused():
    logits, actions, *_ = map(torch.from_numpy, ppo_inputs(4, 3))
    with pytest.raises(ValueError, match="mixed devices: targets is on meta"):
        tc.CrossEntropyLoss().forward(logits, actions.to("meta"))
    with pytest.raises(ValueError, match="no backend for device 'tpu'"):
        tc.get_backend("tpu")


FLOAT16_WITHOUT_AN_INSTRUCTION = """
import numba, numpy as np, trustclip as tc
from trustclip.backends.cpu.vectors.memory import address, load, store

@numba.njit
def copy(source, target):
    for index in range(len(source)):
        store(address(target) + index, load(address(source) + index, 1), 1)

halves, floats = np.arange(2**16).astype("i2").view("f2"), np.empty(2**16, "f4")
copy(halves.view("i2"), floats)
np.testing.assert_array_equal(floats, halves.astype("f4"))
ties = (floats[:-1] + floats[1:]) / 2
floats = np.concatenate([floats, ties, *(np.nextafter(ties, np.float32(x)) for x in (0, 1e9))])
floats = np.append(floats, np.float32([65519.9, 65520, -1e30, 1e-30]))
halves = np.empty(len(floats), "f2")
copy(floats, halves.view("i2"))
np.testing.assert_array_equal(halves, floats.astype("f2"))

loss = tc.CrossEntropyLoss()
print(loss.forward(np.float16([[2, 2, -np.inf]]), [0]), *loss.backward()[0])
"""


def test_float16_on_a_processor_that_cannot_convert_it():
    printed = python(
        FLOAT16_WITHOUT_AN_INSTRUCTION, NUMBA_CPU_NAME="generic", PYTHONWARNINGS="ignore"
    )
    assert [*map(float, printed.split())] == pytest.approx([np.log(2), -0.5, 0.5, 0])
