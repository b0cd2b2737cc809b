"""The compiled engine and the torch engine take the same steps, and stop at the same place."""

import contextlib
import copy
import itertools
import sys
from functools import partial

import numpy as np
import pytest
import torch
from driving import weights
from recorded import Drift
from toy_envs import ACTION_SPACES
from toy_games import Nim
from twins import as_torchs, randomised

import trustclip as tc

SMALL = tc.PPOConfig(n_envs=2, n_steps=32, batch_size=24, n_epochs=4, learning_rate=0.01)
WIDE_AND_DUAL = {"clip_range_high": 0.05, "dual_clip": 1.02}


@pytest.mark.parametrize(
    ("actions", "settings"),
    [
        ("discrete", {"target_kl": 0.001}),
        ("box", {"target_kl": 0.001}),
        ("box", {"use_sde": True, "sde_sample_freq": 4}),
        ("mixed", {"use_sde": True, "target_kl": 0.001}),
        ("mixed", {"desired_kl": 0.001}),
        ("box", {"use_sde": True, "desired_kl": 0.001}),
        ("discrete", WIDE_AND_DUAL),
        ("mixed", WIDE_AND_DUAL),
    ],
)
def test_both_engines_follow_the_objective(actions, settings):
    env, config = partial(Drift, ACTION_SPACES[actions]), SMALL.replace(net_arch=[9])
    compiled, plain = tc.PPO(env, config.replace(**settings)), tc.PPO(env, config)
    with_torch = tc.PPO(env, config.replace(**settings), policy=torch.nn.Identity())
    with_torch.core.policy.load_weights(as_torchs(compiled))
    expected, found = [], []
    compiled.learn(128, expected.append), with_torch.learn(128, found.append)

    for name, tensor in as_torchs(compiled).items():
        np.testing.assert_allclose(weights(with_torch)[name], tensor, atol=1e-5)
    timeless = ([m._replace(seconds=0, steps_per_second=0) for m in ms] for ms in (found, expected))
    np.testing.assert_allclose(*timeless, rtol=1e-4, atol=1e-5)
    assert (expected[0].minibatches < 12) == ("target_kl" in settings)
    moved = weights(plain.learn(128))["actor.0.weight"] - weights(compiled)["actor.0.weight"]
    assert np.abs(moved).max() > 1e-3


@pytest.mark.parametrize("setting", [{"clip_range_high": 0}, {"dual_clip": 1}])
def test_bounds_that_leave_no_room_are_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        tc.PPOConfig(**setting)


def test_a_layer_trains_for_as_long_as_it_is_not_frozen(tmp_path):
    module = torch.nn.Linear(4, 8).requires_grad_(False)
    agent = tc.PPO("CartPole-v1", SMALL, policy=module)
    for is_trained in False, True, False:
        before = module.requires_grad_(is_trained).weight.clone()
        agent.learn(1)
        assert torch.equal(module.weight, before) != is_trained

    agent.save(tmp_path / "agent")
    loaded = tc.PPO.load(tmp_path / "agent", policy=(twin := copy.deepcopy(module)))
    for each in module, twin:
        each.requires_grad_()
    np.testing.assert_equal(weights(loaded.learn(1)), weights(agent.learn(1)))


def test_the_default_widths_add_layers_to_a_module_only_where_they_are_named(tmp_path):
    features, both = torch.nn.Identity(), {"pi": [64, 64], "vf": [64, 64]}
    bare = tc.PPO("CartPole-v1", policy=features)
    deep = tc.PPO("CartPole-v1", tc.PPOConfig(net_arch=[64, 64]), policy=features)
    assert (len(weights(bare)), len(weights(deep))) == (5, 13)
    quick = {"policy": features, "steps": 8, "n_steps": 8, "eval_episodes": 0, "progress": False}
    tc.train("CartPole-v1", preset=False, out=tmp_path / "a", **quick)
    again = tc.train("CartPole-v1", tmp_path / "a/config.yml", out=tmp_path / "b", **quick)
    assert len(weights(again.agent)) == 5  # that file holds the default, which nobody named
    for agent, spelling in itertools.product([bare, deep], [[64, 64], both]):
        agent.save(tmp_path / "agent")
        loaded = tc.PPO.load(tmp_path / "agent", settings={"net_arch": spelling}, policy=features)
        np.testing.assert_equal(weights(loaded), weights(agent))


def learn_traced(agent, before_line):
    """One iteration, with a call before each line of `ppo` and of self-play."""

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith(("trustclip.ppo", "trustclip.games.self")):
            return None
        if event == "line":
            before_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        agent.learn(1)
    finally:
        sys.settrace(usual)


def press_ctrl_c_at(chosen, line):
    if line == chosen:
        raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore:the envs' state")
def test_an_iteration_counts_whole_or_not_at_all_wherever_it_is_interrupted():
    games = {"snapshot_share": 0.5, "snapshot_every": 1, "normalize": True}
    config = tc.PPOConfig(n_steps=6, n_epochs=1, net_arch=[4], n_snapshots=2, **games)
    agent, outcomes = tc.PPO(Nim, config), set()
    randomised(agent.core.policy.actor)

    def trained():
        state = agent.core.state()
        return copy.deepcopy([state[name] for name in ("policy", "normalizers")]), (
            state["progress"]["iteration"],
            state["optimizer"]["steps"],
            state["snapshots"]["taken"] - 1,
        )

    learn_traced(agent.learn(1), (lines := set()).add)
    for line in sorted(lines):
        before, counts = trained()
        with contextlib.suppress(KeyboardInterrupt):
            learn_traced(agent, partial(press_ctrl_c_at, line))
        after, (iterations, *others) = trained()
        assert others == [iterations] * 2
        outcomes.add(iterations - counts[0])
        if iterations == counts[0]:
            np.testing.assert_equal(after, before)
        agent.learn(1)  # which opens the envs again
    assert outcomes == {0, 1}
