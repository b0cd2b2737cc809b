"""`policy="attention"` and `pointer`."""

import copy
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from toy_sets import ROW, SMALL, Jobs, Market, trained

import trustclip as tc
from trustclip.errors import UsageError

KINDS = ["box", "stacked", "tuples"]


@cache
def agent_for(kind="box", action="pointer"):
    pointer = action != "reals" and "jobs"
    return trained(partial(Jobs, kind=kind, action=action, extras=True), pointer=pointer)


def observation(jobs, machines=((1, 2), (300, 4), (50, 600))):
    return {"jobs": jobs, "machines": np.float32(machines), "clock": [200.0], "shift": 1}


def rows(n, seed=0):
    return np.random.default_rng(seed).uniform(1, 1000, (n, 2)).astype(np.float32)


def padded(jobs, n):
    return np.pad(jobs, ((0, n), (0, 0)))


@pytest.mark.parametrize("kind", ["box", "stacked"])
@given(n=st.integers(1, 12), seed=st.integers(0, 1000))
def test_the_order_of_rows_changes_nothing(kind, n, seed):
    jobs, machines = rows(n, seed), rows(3, seed + 1)
    order = np.random.default_rng(seed).permutation(n)
    both = [observation(jobs, machines), observation(jobs[order], machines[::-1])]
    found = agent_for(kind).predict_batch(both)
    logs = np.log(found.probabilities[:, :n])
    assert n == 1 or np.ptp(logs[0]) > 1e-4
    np.testing.assert_allclose(logs[1], logs[0][order], atol=2e-6)
    np.testing.assert_allclose(found.values[1], found.values[0], atol=1e-5)
    pooled = agent_for(kind, "reals").predict_batch(both).actions
    np.testing.assert_allclose(pooled[1], pooled[0], atol=1e-6)


@given(n=st.integers(0, 8), extra=st.integers(1, 6), seed=st.integers(0, 1000))
def test_the_amount_of_padding_changes_nothing(n, extra, seed):
    agent, jobs = agent_for(), rows(n, seed)
    alone = agent.predict_batch([observation(jobs)])
    # Beside a longer set, the padding really goes through the network.
    for batch in [padded(jobs, extra)], [padded(jobs, extra), rows(n + extra)]:
        found = agent.predict_batch([*map(observation, batch)])
        width = alone.probabilities.shape[1]
        np.testing.assert_allclose(
            found.probabilities[0, :width], alone.probabilities[0], atol=1e-6
        )
        np.testing.assert_allclose(found.values[0], alone.values[0], atol=1e-5)
        assert not found.probabilities[0, width:].any()


def test_the_amount_of_padding_changes_no_training():
    class Padded(gym.ObservationWrapper):
        observation_space, action_space = spaces.Box(0, 1000, (9, 2)), spaces.Discrete(9)

        def observation(self, jobs):
            return padded(jobs, 4)

    weights = [trained(env).core.policy.weights() for env in (Jobs, lambda: Padded(Jobs()))]
    for name, tensor in weights[0].items():
        np.testing.assert_allclose(weights[1][name], tensor, atol=1e-6, err_msg=name)


def test_only_rows_of_zeros_at_the_end_of_a_box_are_padding():
    jobs = np.float32([[5, 5], [0, 0], [9, 1], [0, 0]])
    for kind, expected in ("box", [1, 1, 1, 0]), ("stacked", [1, 1, 1, 1, 0]):
        [shares] = agent_for(kind).predict_batch([observation(jobs)]).probabilities
        assert (shares > 0).tolist() == expected


@pytest.mark.parametrize("kind", KINDS)
def test_rows_share_one_normaliser_which_never_sees_padding(kind):
    seen = []

    class Keeping(tc.Callback):
        def on_rollout(self, training):
            for jobs in training.rollout.observations.reshape(32, *[5, 2][: 2 * (kind == "box")]):
                seen.extend(row.copy() for row in jobs if row.any())

    agent = tc.PPO(partial(Jobs, kind=kind), SMALL).learn(64, Keeping())
    weights = agent.core.policy.weights()
    np.testing.assert_allclose(weights["body.0.scalers.1.mean"], np.mean(seen, 0), rtol=1e-4)
    np.testing.assert_allclose(1 / weights["body.0.scalers.1.scale"], np.std(seen, 0), rtol=1e-4)


def test_the_policy_that_learns_is_the_one_that_acted():
    kls = []
    config = SMALL.replace(batch_size=32, pointer="jobs")
    agent = tc.PPO(partial(Jobs, extras=True, mask="method"), config)
    agent.learn(96, lambda metrics: kls.append(metrics.approx_kl))
    assert max(map(abs, kls)) < 1e-10


@pytest.mark.parametrize(
    ("kind", "mask"),
    [
        *[(kind, mask) for kind in ("box", "tuples") for mask in (None, "method", "entry")],
        ("stacked", "short"),
    ],
)
def test_it_picks_only_legal_rows_of_any_number_and_lives_through_empty_sets(kind, mask):
    """The env asserts that each action is legal."""
    make = partial(Jobs, kind=kind, mask=mask, idles=True)
    agent, env = trained(make), make(rows=12)
    played = agent.evaluate(2, deterministic=False, env=partial(make, rows=12))
    assert played.mean_length >= 11
    player = agent.player(deterministic=False)
    (shown, _), done = env.reset(seed=0), False
    while not done:
        legal = env.action_masks() if mask in ("method", "short") else None
        greedy = agent.predict(shown, action_mask=legal)
        assert agent.explain(shown, action_mask=legal).action == greedy
        shown, _, done, _, _ = env.step(player(shown, legal))


def test_a_sequence_gets_attention_with_no_settings_and_its_baselines_pick_rows(tmp_path):
    env = partial(Jobs, kind="tuples", action="reals")
    agent = tc.PPO(env)
    assert agent.core.policy.kind == "attention"
    assert agent.config.normalizes_observations
    run = tc.train(
        partial(Jobs, kind="stacked"),
        steps=256,
        pointer=True,
        out=tmp_path / "run",
        eval_env=partial(Jobs, 7, "stacked"),
        eval_episodes=20,
        baselines={"best": lambda jobs: int(jobs[:, 0].argmax())},
    )
    assert set(run.baselines) == {"best", "random", "constant"}  # one that fails is left out


@pytest.mark.parametrize("kind", ["box", "tuples"])
def test_start_from_takes_more_rows(kind, tmp_path):
    make = partial(Jobs, kind=kind, mask="entry")
    first = trained(make)
    first.save(path := tmp_path / "first.safetensors")
    larger = partial(make, rows=9)
    shown = larger().reset(seed=0)[0]
    loaded = tc.PPO.load(path, larger)
    np.testing.assert_array_equal(
        *(x.predict_batch([shown]).probabilities for x in (first, loaded))
    )
    run = tc.train(larger, steps=32, start_from=path, out=tmp_path / "run", eval_episodes=2)
    assert run.metrics["mean_length"][-1] >= 7
    assert tc.PPO.load(run).predict(make().reset(seed=0)[0]) < 5


def test_the_answers_for_other_sizes_follow_later_training():
    agent, shown = trained(), [rows(9)]
    before = agent.predict_batch(shown).values
    after = agent.learn(32).predict_batch(shown).values
    fresh = tc.PPO(Jobs, SMALL).learn(96).predict_batch(shown).values
    assert before != after == fresh


@pytest.mark.parametrize("kind", ["box", "tuples"])
def test_resuming_is_exact(kind, tmp_path):
    env = partial(Jobs, kind=kind, mask="method", extras=True)
    agent = trained(env, pointer="jobs")
    agent.save(path := tmp_path / "agent.safetensors")
    resumed = tc.PPO.load(path, env).learn(64)
    np.testing.assert_equal(resumed.core.policy.weights(), agent.learn(64).core.policy.weights())


@pytest.mark.parametrize("way", ["workers", "sync", "wrapped"])
def test_every_way_of_stepping_gives_the_same_run(way):
    make = partial(Jobs, kind="tuples", mask="entry")
    mode = gym.vector.AutoresetMode.SAME_STEP
    if way == "workers":
        other = trained(make, n_workers=1)
    else:
        envs = gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)
        other = trained(gym.vector.VectorWrapper(envs) if way == "wrapped" else envs)
    other.close()
    np.testing.assert_equal(other.core.policy.weights(), trained(make).core.policy.weights())


def test_a_privileged_critic_reads_its_own_sets():
    env = partial(Jobs, kind="stacked", extras=True)
    agent = trained(env, actor_keys=["jobs"], critic_keys=["jobs", "machines", "clock"])
    shown = [observation(rows(8)), observation(rows(8), rows(7, seed=1))]
    found = agent.predict_batch(shown)
    np.testing.assert_allclose(*found.probabilities, atol=1e-7)
    assert abs(found.values[0] - found.values[1]) > 1e-4
    assert agent.predict({"jobs": rows(8)}) == found.actions[0]


def test_other_parts_of_an_action_read_the_pooled_set():
    make = partial(Jobs, action="mixed", mask="method")
    with pytest.raises(UsageError, match="has the set's name"):
        trained(make)
    make = partial(make, extras=True)
    agent = trained(make, pointer="jobs", use_sde=True)
    assert agent.evaluate(2, env=partial(make, rows=9)).mean_length >= 7


@pytest.mark.parametrize("kind", ["box", "stacked"])
def test_explain_says_which_rows_mattered(kind):
    agent, jobs = agent_for(kind), rows(7)
    shown = observation(padded(jobs, 2) if kind == "box" else jobs)
    why = agent.explain(shown, "value")
    assert len(why.by_row["jobs"]) == len(shown["jobs"])
    assert not why.by_row["jobs"][7:].any()
    named = dict(zip(why.feature_names, why.relevance, strict=True))
    assert named["jobs[6, 0]"] + named["jobs[6, 1]"] == why.by_row["jobs"][6]
    flipped = agent.explain(observation(jobs[::-1]), "value")
    np.testing.assert_allclose(flipped.by_row["jobs"][::-1], why.by_row["jobs"][:7], atol=1e-5)

    # The shares add up to the difference from sets of average rows.
    mean = {n: agent.core.policy.weights()[f"body.0.scalers.{n}.mean"] for n in range(3)}
    with torch.no_grad():
        network = copy.deepcopy(agent.core.policy.network)
        for scaler in network.body[0].scalers:
            scaler.scale.zero_()
        seen = np.tile(mean[1], (5, 1))
        why = agent.explain(observation(rows(5)), "value")
        neutral = network(torch.tensor(agent.core.policy.encoded(observation(seen)))).values
    assert why.absorbed == pytest.approx(neutral.item(), abs=0.05 * abs(why.relevance).sum())


def test_features_of_rows_are_ranked_as_one():
    agent = trained(partial(Jobs, kind="stacked"), feature_names=["pay", "size"])
    ranking = agent.rank_features(1, measured_episodes=2)
    assert set(ranking.shares) == set(ranking.lost_return) == {"pay", "size"}
    assert agent.explain(rows(2)).feature_names == ["pay[0]", "size[0]", "pay[1]", "size[1]"]


def test_it_clones_an_expert():
    episodes = []
    for seed in range(60):
        jobs = rows(5, seed)
        episodes.append({"observations": [jobs, jobs[:0]], "actions": [jobs[:, 0].argmax()]})
    agent = tc.PPO(partial(Jobs, kind="stacked"), SMALL)
    agent.imitate(episodes, epochs=10, learning_rate=0.01)
    unseen = [rows(5, seed) for seed in range(100, 140)]
    assert np.mean(agent.predict_batch(unseen).actions == [x[:, 0].argmax() for x in unseen]) > 0.6


def test_an_expert_may_pick_an_absent_row_only_in_an_empty_set():
    episode = {"observations": [rows(0), rows(3), rows(2)], "actions": [4, 2, 2]}
    with pytest.raises(UsageError, match="step 2: the action 2 picks a row that the set does not"):
        tc.PPO(partial(Jobs, kind="stacked"), SMALL).imitate([episode])


@pytest.mark.parametrize("kind", ["box", "stacked"])
def test_a_teacher_takes_more_rows(kind, tmp_path):
    teacher, larger = trained(partial(Jobs, kind=kind)), partial(Jobs, kind=kind, rows=9)
    run = tc.train(larger, SMALL, steps=32, teacher=teacher, out=tmp_path / "run", eval_episodes=0)
    rollout = run.agent.core.trainer.rollout
    labels, _ = run.agent.core.training.teaching.prepare().label(rollout, [])
    shown = run.agent.core.policy.encoder.decode(rollout.rows.inputs)
    assert labels.ravel().tolist() == teacher.predict_batch([*shown]).actions.tolist()
    assert labels.max() >= 5


@pytest.mark.parametrize(
    ("kind", "mask", "action"),
    [
        ("stacked", "method", "mixed"),
        pytest.param("box", "entry", "pointer", marks=pytest.mark.slow),
        pytest.param("box", None, "reals", marks=pytest.mark.slow),
    ],
)
def test_the_onnx_file_takes_any_number_of_rows(kind, mask, action, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    make = partial(Jobs, kind=kind, mask=mask, action=action, extras=action == "mixed", idles=True)
    agent = trained(make, pointer=action != "reals" and "jobs")
    agent.export(path := tmp_path / "agent.onnx", values=True)
    model, env = runtime.InferenceSession(path), make(rows=12)
    (shown, _), done = env.reset(seed=0), False
    while not done:
        legal = env._mask() if mask else None
        found = agent.predict_batch([shown], action_masks=[legal] if mask else None)
        feed = {"observation": shown, "action_mask": legal}
        feed |= {f"observation.{k}": v for k, v in shown.items()} if type(shown) is dict else {}
        *actions, value = model.run(None, {x.name: [feed[x.name]] for x in model.get_inputs()})
        expected = found.actions.values() if action == "mixed" else [found.actions]
        for one, other in zip(actions, expected, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-5)
        np.testing.assert_allclose(value, found.values, atol=1e-5)
        shown, _, done, _, _ = env.step(agent.predict(shown, action_mask=legal))


def declaring(observation_space, action_space):
    env = Jobs()
    env.observation_space, env.action_space = observation_space, action_space
    return env


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (partial(Jobs, 1025), {}, "a set may have 1,024 rows, not 1,025"),
        (partial(Jobs, 10**6, "stacked"), {}, "a set may have 1,024 rows, not 1,000,000"),
        (partial(Jobs, extras=True), {}, r"the name of a set \('jobs', 'machines'\), not True"),
        (Jobs, {"pointer": "jobs"}, "pointer must be True, not 'jobs'"),
        (Jobs, {"policy": "mlp"}, "pointer needs policy 'attention'"),
        (Jobs, {"frame_stack": 2}, "frame_stack needs a policy other than attention"),
        (Jobs, {"explore_first": 0.1}, "explore_first needs a policy other than attention"),
        (partial(Jobs, action="reals"), {}, "pointer needs one Discrete action"),
        (partial(Jobs, kind="tuples"), {"policy": "mlp", "pointer": False}, "reads a Sequence"),
        (lambda: declaring(Jobs().observation_space, spaces.Discrete(6)), {}, "5 rows, not 6"),
        (lambda: declaring(spaces.Sequence(ROW), spaces.Discrete(2)), {}, "allows for 2"),
        (lambda: declaring(spaces.Sequence(spaces.Discrete(2)), ROW), {}, "Sequence of a Box"),
        ("CartPole-v1", {}, "pointer needs a set"),
        ("CartPole-v1", {"pointer": False}, "attention needs a set"),
    ],
)
def test_what_cannot_work_is_refused_in_a_line(env, settings, message):
    with pytest.raises(UsageError, match=message):
        trained(env, **settings)


@pytest.mark.parametrize("kind", ["box", "stacked"])
def test_predict_refuses_bad_sets(kind):
    agent = agent_for(kind)
    assert agent.predict(observation(rows(1024))) < 1024
    for jobs, message in [
        (rows(1025), "may have 1,024 rows"),
        (np.ones((4, 3)), r"each of shape \(2,\)"),
        ([[1, 2], [3]], r"each of shape \(2,\)"),
        (3.0, r"each of shape \(2,\)"),
        ([[1, np.nan]], "NaN"),
    ]:
        with pytest.raises(UsageError, match=message):
            agent.predict(observation(jobs))
    with pytest.raises(UsageError, match="action mask has"):
        agent.predict(observation(rows(4)), action_mask=[1, 1, 1])


@pytest.mark.parametrize("settings", [{}, {"agent_index": True, "critic_state": True}])
def test_each_group_of_a_game_may_have_attention(settings, tmp_path):
    groups = {"buyers": ["a", "b"], "sellers": ["c"]}
    agent = trained(Market, groups=groups, **settings)
    agent.save(path := tmp_path / "agent.safetensors")
    resumed = tc.PPO.load(path, Market).learn(96)
    shown = [rows(9)]
    values = [
        x.predict_batch(shown, agents=["a"]).probabilities for x in (agent.learn(96), resumed)
    ]
    np.testing.assert_array_equal(*values)
    assert agent.predict(np.ones((9, 3)), agent="c") < 9
    played = agent.evaluate(2, env=partial(Market, 9), fixed={"sellers": "random"})
    assert played.groups["buyers"] > 0


@pytest.mark.parametrize("group", ["buyers", "sellers"])
def test_a_fixed_agent_takes_more_rows_in_training(group):
    groups = {"buyers": ["a", "b"], "sellers": ["c"]}
    fixed = {group: trained(Market, groups=groups, agent_index=True)}
    assert trained(partial(Market, 9), groups=groups, fixed=fixed).steps == 64
