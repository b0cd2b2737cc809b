"""The preset `auto`: one recipe for any env, sized to its spaces and to the budget.

It plays no step to choose. What the spaces cannot tell, training finds out as it goes: see
`ppo/adaptation.py`. `docs/performance.md` has what each part adds.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from trustclip.envs.adapters.base import Description
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.tree import Space, is_image, leaves
from trustclip.envs.spaces.views import Views
from trustclip.policies.choose import policy_kind
from trustclip.policies.design import Design
from trustclip.settings.run_config import RunConfig

Settings = dict[str, Any]

_N_ENVS, _FEWEST_STEPS, _MOST_MINIBATCHES = 8, 16, 32
# Small rollouts make many updates of a small budget. Past this many, a rollout grows instead.
_SMALLEST_ROLLOUT, _LARGEST_ROLLOUT, _MOST_UPDATES = 512, 8192, 4000
_FEW_READINGS = 10
# With many joints, a few envs give too noisy a gradient to walk by. A batch has more to spare.
_FEW_JOINTS, _N_ROBOTS = 8, 256
# On shallow rollouts a robot settles for a poor gait, or loses a good one. Deep ones take longer.
_LONG_RUN, _N_ENVS_FOR_A_GAIT, _SMALLEST_ROLLOUT_FOR_A_GAIT = 750_000, 4, 1024
_EXPLORING_UPDATES, _MOST_EXPLORING_SHARE = 100, 0.15
# A call of torch costs about the same for 8 envs as for 32, and small minibatches are dear.
_N_ENVS_ON_SETS, _SMALLEST_ROLLOUT_ON_SETS = 32, 1024
# Attention's critic shares the actor's layers. In centring's unit, its loss is too small to train
# them. Picking a row soon pays, and with little entropy a policy stays at that first greedy rule.
_INSTEAD_ON_SETS: Settings = {
    "center_rewards": False,
    "normalize_advantage": True,
    "gamma": 0.99,
    "gae_lambda": 0.9,
    "ent_coef": "lin_0.08",
}


class Auto(NamedTuple):
    """The recipe, and where it tells what it chose."""

    say: Callable[[str], object]

    def choose(self, given: RunConfig, module: Any, n_ranks: int, env: Description) -> Settings:
        """The settings that `given` leaves open."""
        codec = ActionCodec(env.action_space, rescale=True)
        design = Design.of(policy_kind(env.policy_space, given, module))
        budget = given.n_timesteps / n_ranks
        sizes = _sizes(given, env, budget, design, codec)
        n_updates = budget / (sizes["n_envs"] * sizes["n_steps"])
        chosen: Settings = {}
        seen = Views.of(env.policy_space, given).actor
        units = _units(seen, codec, design)
        scaled = given.replace(**units | given.explicit())
        for topic, settings in {
            "any units": units,
            "looking ahead": {"gamma": "auto", "gae_lambda": "auto"},
            "exploring": _exploration(scaled, codec, design, n_updates),
            "the networks": _network(design, codec, seen, budget),
            "this budget": sizes,
        }.items():
            left_open = {k: v for k, v in settings.items() if k not in given.model_fields_set}
            if design.reads_sets:
                left_open = {k: _INSTEAD_ON_SETS.get(k, v) for k, v in left_open.items()}
            if left_open:
                self.say(f"  for {topic}: {', '.join(f'{k}={v}' for k, v in left_open.items())}")
            chosen |= left_open
        return chosen


def _units(seen: Space, codec: ActionCodec, design: Design) -> Settings:
    settings: Settings = {"normalize": True, "norm_epsilon": 1e-20, "center_rewards": True}
    settings["normalize_advantage"] = "running"
    reads_pixels = not (design.is_mlp or design.reads_sets)
    if reads_pixels and is_image(seen):
        settings["norm_obs"] = False  # images have a scale of their own
    if codec.is_rescaled:
        settings["rescale_actions"] = True
    return settings


def _exploration(
    config: RunConfig, codec: ActionCodec, design: Design, n_updates: float
) -> Settings:
    if config.demonstrations or config.teacher:  # they show the rewards, and set the noise
        return {}
    settings: Settings = {}
    if config.normalizes_observations and config.normalizes_rewards and not design.reads_sets:
        share = min(_EXPLORING_UPDATES / n_updates, _MOST_EXPLORING_SHARE)
        settings["explore_first"] = float(f"{share:.2g}")
    if not codec.is_real.any():
        return settings | {"ent_coef": "lin_0.05"}
    if config.use_sde:  # its noise is a sum over a hidden layer
        return settings | {"log_std_init": -2.0}
    # The floor is for the length of the noise, so each of several actions needs less.
    floor = round(1 / math.sqrt(codec.is_real.sum()), 2)
    return settings | {"log_std_init": -1.0, "noise_floor": floor}


def _network(design: Design, codec: ActionCodec, seen: Space, budget: float) -> Settings:
    if design.reads_sets:  # an epoch is dear, and each decision teaches about all its rows
        heads = {"net_arch": [128, 64], "activation": "relu"}
        return heads | {"learning_rate": "lin_0.002", "n_epochs": 3}
    if not design.is_mlp:  # a CNN or the user's module keeps its own shape
        return {"learning_rate": "lin_0.0003", "n_epochs": 4}
    # Clipping would make a rare failure count no more than a quiet step. An LSTM needs it.
    settings: Settings = {} if design.has_lstm else {"max_grad_norm": 100.0}
    # ReLU soon learns where to switch. Among many real numbers, a smooth network guesses better.
    n_readings = sum(x.size for x in leaves(seen, "observation") if x.space.dtype.kind == "f")
    settings["activation"] = "elu" if codec.has_joints or n_readings > _FEW_READINGS else "relu"
    if codec.has_joints:
        settings["net_arch"] = {"pi": [64, 64], "vf": [128, 128]}
        # Large steps pay only at first, and a long run would keep them up for too long.
        rate = min(max(0.5 / math.sqrt(budget), 0.0005), 0.001)
        return settings | {"learning_rate": f"lin_{rate:.2g}", "n_epochs": 10}
    settings["net_arch"] = {"pi": [64, 64], "vf": [96, 96]}
    return settings | {"learning_rate": "lin_0.001", "n_epochs": 6}


def _sizes(
    given: RunConfig, env: Description, budget: float, design: Design, codec: ActionCodec
) -> Settings:
    own = given.explicit()
    usual, fewest = _N_ENVS, _SMALLEST_ROLLOUT
    if design.reads_sets:
        usual, fewest = _N_ENVS_ON_SETS, _SMALLEST_ROLLOUT_ON_SETS
    elif env.batch_size and codec.is_real.sum() > _FEW_JOINTS:
        usual = _N_ROBOTS
    elif codec.has_joints and budget >= _LONG_RUN and (env.fixed_size or 1) <= _N_ENVS:
        usual, fewest = _N_ENVS_FOR_A_GAIT, _SMALLEST_ROLLOUT_FOR_A_GAIT
    # Several copies of an env that starts a log would all write to that one file.
    n_envs = env.fixed_size or own.get("n_envs") or (1 if any(env.logs) else usual)
    rows = 2 ** round(math.log2(max(1, budget / _MOST_UPDATES)))
    rows = min(max(rows, fewest), _LARGEST_ROLLOUT)
    n_steps = min(max(rows // n_envs, _FEWEST_STEPS), max(1, math.ceil(budget / n_envs)))
    n_steps = own.get("n_steps", n_steps)
    batch_size = max(rows // 4, n_envs * n_steps // _MOST_MINIBATCHES)
    sizes: Settings = {"n_envs": n_envs, "n_steps": n_steps, "batch_size": batch_size}
    if n_envs * n_steps > 2 * rows:  # so many steps on one rollout can carry the policy far from it
        sizes["target_kl"] = 0.05
    return sizes
