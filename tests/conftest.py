import importlib.util
import os
import signal
import sys

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import settings

import trustclip as tc
from trustclip.policies import choose
from trustclip.policies.compiled import CompiledPolicy

# `make test-windows` and `make test-arm` have no torch, and would find the folder tests/torch.
if getattr(importlib.util.find_spec("torch"), "origin", None):
    import torch

    torch.set_num_threads(1)
    # Without a GPU the Triton kernels run in Triton's interpreter. This must precede its import.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"

# Hugging Face's libraries read this when they are imported. It also stops TRL's usage reports.
os.environ["HF_HUB_OFFLINE"] = "1"

# The oldest Gymnasium that we support has these envs only under their earlier ids.
for name, earlier in ("Taxi-v4", "Taxi-v3"), ("CliffWalking-v1", "CliffWalking-v0"):
    if name not in gym.registry:
        spec = gym.spec(earlier)
        gym.register(name, spec.entry_point, max_episode_steps=spec.max_episode_steps)

# A background job ignores SIGINT and nohup SIGHUP, and so would every run that a test signals.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform != "win32":
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-packages", action="store_true", help="fail a test whose package is missing"
    )


def pytest_configure(config):
    import_or_skip = pytest.importorskip

    def import_or_fail(name):
        has_no_wheel = name == "triton" and sys.platform != "linux"
        return import_or_skip(name) if has_no_wheel else importlib.import_module(name)

    if config.getoption("--require-packages"):
        pytest.importorskip = import_or_fail


class Target:
    """A backend, and the kind of tensor to hand it."""

    def __init__(self, name):
        self.name = name
        if name == "cuda":
            pytest.importorskip("triton")
        self.backend = tc.get_backend(name if name in ("cuda", "plain") else "cpu")
        on_a_gpu = self.backend.name != "cpu" and torch.cuda.is_available()
        self.device = "cuda" if on_a_gpu else "cpu"

    def put(self, *arrays):
        arrays = [np.array(array) for array in arrays]
        if self.name == "numpy":
            return arrays
        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def run(self, loss_class, *arguments, **options):
        """(value, gradient as NumPy). Every argument but a plain float is made a tensor."""
        loss = loss_class(self.backend)
        moved = [each if type(each) is float else self.put(each)[0] for each in arguments]
        value = loss.forward(*moved, **options)
        gradient = loss.backward()
        assert type(value) is float
        assert type(gradient) is type(moved[0])
        assert (gradient.shape, gradient.dtype) == (moved[0].shape, moved[0].dtype)
        return value, np.asarray(gradient if self.name == "numpy" else gradient.cpu())


@pytest.fixture(scope="module", params=["numpy", "torch", "cuda", "plain"])
def target(request):
    return Target(request.param)


@pytest.fixture(params=["torch", "cuda", "plain"])
def torch_target(request, monkeypatch):
    """A `Target` whose backend `trustclip.torch` uses, whatever device the tensors are on."""
    target = Target(request.param)
    monkeypatch.setattr("trustclip.torch.kernels.backend_for", lambda tensor: target.backend)
    return target


@pytest.fixture
def on_torch(monkeypatch):
    """Calls a function while built-in networks get the engine that they would on a GPU."""

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(choose, "mlp_needs_torch", lambda config: True)
            agent = function(*arguments)
        assert not isinstance(agent.core.policy, CompiledPolicy)
        return agent

    return call


@pytest.fixture(scope="module")
def zennit_rules():
    # The package's __init__ imports torchvision, which its rules do not need.
    sys.modules["zennit"] = importlib.util.module_from_spec(importlib.util.find_spec("zennit"))
    yield importlib.import_module("zennit.rules")
    del sys.modules["zennit"]
