"""The import from SB3, against SB3, over the product of spaces, policies and vector wrappers.

Each model is loaded in two ways: with its `VecEnv`, and with the bare env and settings. It must
act as SB3 does, unless `cause_of_refusal` names a cause, and then the error must name it too.
"""

import copy
import itertools
import random
import warnings
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.preprocessing import is_image_space

import trustclip as tc


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def unsorted(**entries):
    return spaces.Dict(OrderedDict(entries))


VECTOR, GRID = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2, 3))
OBSERVATIONS = {
    "vector": spaces.Box(90, 99, (3,), np.float64),
    "grid": GRID,
    "codes": spaces.Box(0, 10, (4, 5, 3), np.uint8),
    "bytes": image(4, 5),
    "choice": spaces.Discrete(5),
    "choice from 1": spaces.Discrete(5, start=1),
    "choices": spaces.MultiDiscrete([2, 3]),
    "bits": spaces.MultiBinary([2, 3]),
    "icon": image(5, 7, 3),  # a stack of two has more channels than rows
    "picture": image(36, 38, 2),
    "picture, channels first": image(2, 36, 38),
    "floats, channels first": spaces.Box(0, 1, (2, 36, 38)),
    "dict": unsorted(z=VECTOR, card=spaces.Discrete(3), cards=spaces.MultiDiscrete([2, 3]), a=GRID),
    "dict of boxes": unsorted(z=VECTOR, a=GRID),
    "dict with a picture": unsorted(speed=GRID, camera=image(36, 38, 2), angle=VECTOR),
    "dict with a picture and bytes": unsorted(camera=image(2, 36, 38), board=image(4, 5)),
}
ACTIONS = {
    "choice": spaces.Discrete(4),
    "choice from -1": spaces.Discrete(4, start=-1),
    "choices": spaces.MultiDiscrete([2, 3]),
    "bits": spaces.MultiBinary(3),
    "reals": spaces.Box(-0.5, 0.5, (2, 2)),
    "whole numbers": spaces.Box(-2, 2, (2,), np.int64),
}
HEADS = [
    *(("plain", actions) for actions in ACTIONS),
    *(("maskable", actions) for actions in ("choice", "choices", "bits")),
    ("gSDE", "reals"),
]
N_FRAMES, N_ENVS, N_STEPS = 2, 2, 6


def normalizing(env, skip=None, **options):
    """With random statistics. It leaves out the entries that SB3 cannot normalise."""
    boxes = [key for key, space in entries(env).items() if isinstance(space, spaces.Box)]
    keys = [key for key in boxes if key != skip]
    keys = keys if isinstance(env.observation_space, spaces.Dict) else None
    before = dict(entries(env))
    env = vec_env.VecNormalize(env, training=False, norm_obs_keys=keys, **options)
    rng = np.random.default_rng(0)
    for key in (keys or [None]) if env.norm_obs else ():
        running, space = env.obs_rms[key] if key else env.obs_rms, before[key]
        running.mean = rng.uniform(space.low, space.high)
        running.var = (rng.uniform(0.05, 0.5, space.shape) * (space.high - space.low)) ** 2
    return env


NORMALIZERS = {
    "normalize": normalizing,
    "normalize rewards": partial(normalizing, norm_obs=False),
    "normalize all but the camera": partial(normalizing, skip="camera"),
}
STACKS = {
    f"stack {order or 'auto'}": partial(
        vec_env.VecFrameStack, n_stack=N_FRAMES, channels_order=order
    )
    for order in (None, "first", "last")
}
WRAPPERS = NORMALIZERS | STACKS | {"transpose": vec_env.VecTransposeImage}
NESTINGS = [
    nesting
    for chosen in itertools.product([None, *NORMALIZERS], [None, *STACKS], [None, "transpose"])
    for nesting in itertools.permutations(filter(None, chosen))
]
"""The innermost wrapper comes first."""


class Case(NamedTuple):
    observations: str
    wrappers: tuple[str, ...]
    policy: str
    variant: str
    actions: str


class Drawn(gym.Env):
    """Random observations, in episodes of three steps."""

    def __init__(self, observations, actions="choice"):
        # VecNormalize overwrites the entries of a Dict space.
        self.observation_space = copy.deepcopy(OBSERVATIONS[observations])
        self.action_space, self.source = ACTIONS[actions], copy.deepcopy(self.observation_space)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.source.seed(seed)
        self.steps = 0
        return self.source.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.source.sample(), 0.0, self.steps == 3, False, {}


def entries(env):
    return getattr(env.observation_space, "spaces", {None: env.observation_space})


def wrapped(observations, wrappers, actions="choice"):
    env = vec_env.DummyVecEnv([partial(Drawn, observations, actions)] * N_ENVS)
    for name in wrappers:
        env = WRAPPERS[name](env)
    return env


def policies(env):
    """Those that SB3 can build on the env. Its CNN needs 36 pixels each way."""
    if isinstance(env.observation_space, spaces.Dict):
        return ["MultiInput"]
    shape = env.observation_space.shape
    takes_cnn = len(shape) == 3 and min(shape[1:]) >= 36
    is_transposed_by_sb3 = is_image_space(env.observation_space) and sorted(shape)[1] >= 36
    return ["Mlp", "Cnn"] if takes_cnn or is_transposed_by_sb3 else ["Mlp"]


def all_cases(observations):
    cases, has_camera = [], "picture" in observations and "dict" in observations
    for nesting in NESTINGS:
        if "normalize all but the camera" in nesting and not has_camera:
            continue
        try:
            env = wrapped(observations, nesting)
        except (AssertionError, TypeError, ValueError):  # SB3 has no such wrapper for this space
            continue
        cases += [
            Case(observations, nesting, policy, *head) for policy in policies(env) for head in HEADS
        ]
    return cases


def covering_sample(observations):
    """For this space: every policy, variant and action, and every wrapper inside every other."""

    def traits(case):
        if case.actions in ("choice from -1", "whole numbers"):  # a refusal shows nothing else
            return {("actions", case.actions)}
        pairs = itertools.combinations(case.wrappers, 2)
        return {*pairs, *case.wrappers, case.policy, case.variant, ("actions", case.actions)}

    cases = all_cases(observations)
    random.Random(observations).shuffle(cases)
    missing, sample = set().union(*map(traits, cases)), []
    while missing:
        sample.append(max(cases, key=lambda case: len(traits(case) & missing)))
        missing -= traits(sample[-1])
    return sample


def scrambled_model(case, env):
    """The first weights have zero biases and tiny outputs, which would hide mistakes."""
    is_float_cnn = case.policy == "Cnn" and not is_image_space(env.observation_space)
    options = {"ortho_init": False, "normalize_images": not is_float_cnn}
    options |= {"net_arch": [] if case.variant == "gSDE" else {"pi": [8], "vf": [6, 4]}}
    algorithm = MaskablePPO if case.variant == "maskable" else sb3.PPO
    algorithm = partial(algorithm, use_sde=True) if case.variant == "gSDE" else algorithm
    model = algorithm(
        f"{case.policy}Policy", env, n_steps=2, batch_size=4, seed=0, policy_kwargs=options
    )
    with torch.no_grad():
        for each in model.policy.parameters():
            each.normal_(0, 1.2 / each[0].numel() ** 0.5 if each.ndim > 1 else 0.1)
    return model


def cause_of_refusal(case, model, with_vec_env):
    """The limits that docs/migrating.md lists, as a pattern for the error. None must load."""
    names, space = case.wrappers, OBSERVATIONS[case.observations]
    normalizer = next((name for name in names if name in NORMALIZERS), None)
    stack = next((name for name in names if name in STACKS), None)
    normalizes = normalizer not in (None, "normalize rewards")
    stacks_inside = bool(normalizer and stack) and names.index(stack) < names.index(normalizer)
    agent_stacks = stack and not (with_vec_env and (stacks_inside or not normalizer))
    has_cnn = any(".cnn." in name for name in model.policy.state_dict())
    causes = []
    if "from" in case.observations + case.actions:
        causes += ["ignores the start"]
    if case.actions == "whole numbers":
        causes += ["real numbers"]
    if normalizes and stacks_inside and not with_vec_env:
        causes += ["nested as in training"]
    if normalizes and agent_stacks and case.observations.endswith(("codes", "bytes")):
        causes += ["rounded what VecNormalize gave"]
    if has_cnn and normalizes and is_image_space(space):
        causes += ["image that VecNormalize has normalised"]
    if has_cnn and case.observations.endswith("and bytes"):
        causes += ["reads 'board' flat"]
    if has_cnn and agent_stacks:
        shapes = [each.shape for each in entries(model).values() if len(each.shape) == 3]
        causes += ["along another axis"] * (shapes != [(2 * N_FRAMES, 36, 38)])
    return "|".join(causes) or None


def assert_same_behaviour(case, model, agent, our_env):
    for env in model.env, our_env:
        env.seed(1)
    theirs, ours, player = model.env.reset(), our_env.reset(), agent.player(n_envs=N_ENVS)
    rng = np.random.default_rng(0)
    for _ in range(N_STEPS):
        masks = random_masks(rng, case.actions) if case.variant == "maskable" else None
        given = {} if masks is None else {"action_masks": masks}
        expected, _ = model.predict(theirs, deterministic=True, **given)
        np.testing.assert_allclose(player(ours, masks), expected, rtol=1e-4, atol=1e-4)
        if agent.config.frame_stack == 1:
            with torch.no_grad():
                inputs, _ = model.policy.obs_to_tensor(theirs)
                _, values, log_probs = model.policy(inputs, deterministic=True, **given)
            found = agent.predict_batch(ours, action_masks=masks)
            np.testing.assert_allclose(found.values, values[:, 0], rtol=1e-4, atol=1e-4)
            np.testing.assert_allclose(found.log_probs, log_probs, rtol=1e-4, atol=1e-4)
        theirs, (ours, _, ended, _) = model.env.step(expected)[0], our_env.step(expected)
        player.reset(ended)


def random_masks(rng, actions):
    sizes = {"choice": [4], "choices": [2, 3], "bits": [2, 2, 2]}[actions]
    parts = [[rng.permutation(n) <= rng.integers(n) for n in sizes] for _ in range(N_ENVS)]
    return np.array([np.concatenate(row) for row in parts])


def check(case, path):
    """Gives how many of the two ways of loading were refused."""
    make = partial(wrapped, case.observations, actions=case.actions)
    model = scrambled_model(case, env := make(case.wrappers))
    model.save(path)
    n_frames = N_FRAMES if STACKS.keys() & case.wrappers else 1
    bare = {"settings": {"frame_stack": n_frames}, "vec_normalize": model.get_vec_normalize_env()}
    # An agent replaces a VecNormalize and what wraps it. Other wrappers remain the env's.
    kept = tuple(itertools.takewhile(lambda name: name not in NORMALIZERS, case.wrappers))
    loads = [
        (partial(tc.PPO.load, path, env), kept),
        (partial(tc.PPO.load, path, partial(Drawn, case.observations, case.actions), **bare), ()),
    ]
    n_refused = 0
    for (load, wrappers), with_vec_env in zip(loads, (True, False), strict=True):
        if cause := cause_of_refusal(case, model, with_vec_env):
            with pytest.raises(ValueError, match=cause):
                load()
            n_refused += 1
        else:
            with warnings.catch_warnings(action="error"):
                agent = load()
            assert_same_behaviour(case, model, agent, make(wrappers))
    return n_refused


def check_all(cases, folder):
    failures, n_refused = [], 0
    for case in cases:
        try:
            n_refused += check(case, folder / "model.zip")
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{case}: {error!r:.400}")
    print(f"{len(cases)} models, {n_refused} of {2 * len(cases)} loads refused")
    assert cases
    assert not failures, "\n".join([f"{len(failures)} of {len(cases)} failed", *failures[:10]])


@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_a_covering_sample(observations, tmp_path):
    check_all(covering_sample(observations), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_the_whole_product(observations, tmp_path):
    check_all(all_cases(observations), tmp_path)
