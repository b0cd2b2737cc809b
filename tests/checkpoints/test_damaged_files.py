"""A damaged checkpoint is refused in one line."""

import hashlib
import shutil
import warnings

import numpy as np
import pytest
import safetensors.numpy
import torch
from processes import TESTS

import trustclip as tc

FIXTURES = TESTS / "fixtures"


def header_end(content):
    return 8 + int.from_bytes(content[:8], "little")


def damaged_copies(content, n_copies, end=None):
    """Flipped bits, zeroed blocks, noise and cuts, half of them in the header."""
    rng = np.random.default_rng(0)
    for number in range(n_copies):
        copy = bytearray(content)
        at = int(rng.integers(end or [header_end(content), len(content)][number % 2]))
        size = min(int(rng.choice([4, 64, 4096])), len(content) - at)
        match rng.integers(6):
            case 0:
                copy[at : at + size] = bytes(size)
            case 1:
                copy[at : at + size] = rng.bytes(size)
            case 2:
                del copy[at:]
            case _:
                copy[at] ^= 1 << int(rng.integers(7))
        if copy != content:
            yield copy


def assert_one_line(error):
    assert type(error).__name__ == "UsageError", repr(error)
    assert "\n" not in str(error)


def test_any_damage_to_a_new_file_is_refused(tmp_path):
    config = tc.PPOConfig(n_steps=16, normalize=True)
    tc.PPO("CartPole-v1", config).learn(16).save(path := tmp_path / "agent")
    for copy in damaged_copies(path.read_bytes(), 600):
        path.write_bytes(copy)
        with pytest.raises(ValueError, match=r"damaged|not a trustclip|newer than") as caught:
            tc.PPO.load(path)
        assert_one_line(caught.value)


def test_the_checksum_is_as_documented_and_cannot_be_lost(tmp_path):
    tc.PPO("CartPole-v1").save(path := tmp_path / "agent")
    with safetensors.safe_open(path, "numpy") as file:
        stated, content = file.metadata()["sha256"], path.read_bytes()
    assert hashlib.sha256(content.replace(stated.encode(), b"0" * 64)).hexdigest() == stated
    for old, new in (b'"sha256"', b'"sha257"'), (b'"format_version":"4"', b'"format_version":"2"'):
        path.write_bytes(content.replace(old, new))
        with pytest.raises(ValueError, match="checksum"):
            tc.PPO.load(path)


@pytest.mark.parametrize(
    ("name", "part", "value"),
    [
        ("version1", "policy/parameters", np.nan),
        ("version1", "policy/adam_mean", np.nan),
        ("version1-torch", "policy/network", np.nan),
        ("version2", "policy/", np.nan),
        ("version2", "policy/", np.inf),
        ("version2", "optimizer/", np.nan),
        ("version2", "normalizers/", np.nan),
        ("version2", "normalizers/", 0),
        ("version2-torch", "policy/", np.nan),
        ("version2-game", "snapshots/", np.nan),
    ],
)
def test_an_old_file_with_an_impossible_number_is_refused(tmp_path, name, part, value):
    with safetensors.safe_open(path := FIXTURES / name / "last.safetensors", "numpy") as file:
        metadata, tensors = file.metadata(), safetensors.numpy.load_file(path)
    chosen = max(
        (key for key in sorted(tensors) if key.startswith(part)), key=lambda k: tensors[k].size
    )
    tensors[chosen].flat[0] = value
    safetensors.numpy.save_file(tensors, tmp_path / "agent", metadata)
    with pytest.raises(ValueError, match="damaged"):
        tc.PPO.load(tmp_path / "agent", allow_import=True)


class Masking(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("unused", torch.tensor([-np.inf, np.nan]))


def test_a_modules_own_constants_may_be_infinite(tmp_path):
    (agent := tc.PPO("CartPole-v1", policy=Masking())).save(tmp_path / "agent")
    loaded = tc.PPO.load(tmp_path / "agent", policy=Masking())
    assert (
        loaded.predict_batch(np.ones((1, 4))).values == agent.predict_batch(np.ones((1, 4))).values
    )


def resume_damaged(folder, name, n_copies):
    """What each damaged header gives. With no checksum, a changed digit cannot always be told."""
    content = (FIXTURES / name / "last.safetensors").read_bytes()
    for copy in damaged_copies(content, n_copies, header_end(content)):
        shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
        (folder / "last.safetensors").write_bytes(copy)
        try:
            with warnings.catch_warnings(action="ignore"):
                run = tc.Run(folder, allow_import=True)
                run.resume(steps=10**6, eval_episodes=0, callback=lambda _: False, progress=False)
        except Exception as error:
            yield error


@pytest.mark.parametrize("name", ["version1", pytest.param("version2", marks=pytest.mark.slow)])
def test_an_old_file_with_a_damaged_header_gives_no_raw_error(tmp_path, name):
    errors = list(resume_damaged(tmp_path, name, 100))
    assert len(errors) > 50
    for error in errors:
        assert_one_line(error)
