"""An agent's working parts. `PPO` is their public face, and runs and reports use them directly."""

import math
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from trustclip.agent.fitting import (
    with_action_units,
    with_enough_envs,
    with_named_widths,
    with_normalised_sets,
    with_usual_skipping,
    with_usual_views,
)
from trustclip.checkpoints.changes import changed_config, differences, kwargs_for
from trustclip.checkpoints.env import EnvRecord
from trustclip.checkpoints.files import damaged, read_checkpoint
from trustclip.checkpoints.migrations import name_tensors
from trustclip.checkpoints.policy import blank_policy, describe_policy
from trustclip.checkpoints.sb3.files import is_sb3_file
from trustclip.checkpoints.sb3.importing import Sb3Import
from trustclip.checkpoints.sb3.wrappers import without_vec_normalize
from trustclip.envs.adapters.base import Description
from trustclip.envs.sources.source import EnvLike, EnvSource
from trustclip.errors import UsageError, is_from_users_code
from trustclip.games.self_play import SelfPlay, Stakes
from trustclip.loop.envs import EnvOwner
from trustclip.loop.paused import Paused
from trustclip.loop.state import TrainingState
from trustclip.policies.base import Policy
from trustclip.policies.choose import make_policy, policy_kind
from trustclip.policies.resizing import for_env
from trustclip.ppo.ranks import ALONE, Ranks
from trustclip.ppo.rollout import refuse_if_rollout_too_large
from trustclip.settings.config import MOST_SEED, PPOConfig
from trustclip.settings.kinds import whole
from trustclip.settings.traits import Trait


class Core:
    """An agent's policy, its envs and its training."""

    def __init__(self, envs: EnvOwner, policy: Policy, seed: int, ranks: Ranks) -> None:
        """Training starts afresh, from the policy's present weights."""
        self.envs = envs
        self.policy = policy
        self.seed = seed
        self.eval_seed = 0
        """Chooses the episodes of evaluations. Agents share it, so that their scores compare."""
        self.self_play = SelfPlay(policy)
        self.training = TrainingState(envs, policy, seed, ranks, self.self_play)
        self.trainer = self.training.trainer
        self.predict_rng = np.random.default_rng([seed, 0, 2])

    @classmethod
    def new(
        cls,
        env: EnvLike,
        config: PPOConfig,
        seed: int | None,
        module: Any,
        ranks: Ranks = ALONE,
        is_imported: bool = False,
        recipe: Callable[[Description], Mapping[str, Any]] | None = None,
    ) -> Self:
        """If it `is_imported`, its weights are for the entries that `config` says.

        A `recipe` gives further settings, once the env has described itself.
        """
        if module is not None and config.policy != "auto":
            raise UsageError(
                f"give a policy module or the setting policy={config.policy!r}, not both"
            )
        envs = EnvOwner.of(env, config)
        source = envs.source_for(config)
        found = envs.describe(source)
        if recipe:
            config = config.replace(**recipe(found))
        observation_space, action_space = found.policy_space, found.action_space
        n_envs = found.fixed_size
        if n_envs is None:
            config = with_enough_envs(config)
        elif n_envs != config.n_envs:
            if "n_envs" in config.model_fields_set:
                raise UsageError(
                    f"n_envs is {config.n_envs}, but the env that was given has {n_envs}"
                )
            config = config.model_copy(update={"n_envs": n_envs})
        if is_imported:
            envs.record.may_normalise = found.normalises_itself
        else:
            envs.record.refuse_self_normalising(found)
            config = with_usual_skipping(with_usual_views(config, found), found)
        config = with_action_units(config, action_space)
        seed = secrets.randbits(32) if seed is None else whole("seed", seed, highest=MOST_SEED)
        roster = envs.describe(source, config.critic_state).roster
        if not roster.agents:
            config.refuse(config.names_with(Trait.NEEDS_GAME), "a PettingZoo env")
        else:
            config.refuse(("actor_keys", "critic_keys"), "an env of one agent: see critic_state")
        kind = policy_kind(observation_space, config, module)
        config = with_normalised_sets(with_named_widths(config, kind), kind)
        policy = make_policy(kind, observation_space, action_space, config, module, seed, roster)
        refuse_if_rollout_too_large(policy, config.n_envs)
        if ranks.size > 1:
            policy.load_weights(ranks.gather(policy.weights())[0])
        return cls(envs, policy, seed, ranks)

    @classmethod
    def load(
        cls,
        path: Path,
        env: EnvLike | None,
        settings: Mapping[str, Any],
        module: Any,
        allow_import: bool,
        vec_normalize: Any = None,
        ranks: Ranks = ALONE,
    ) -> Self:
        """The arguments are those of `PPO.load`."""
        if is_sb3_file(path) and module is None:
            imported = Sb3Import(path, env, settings, vec_normalize)
            core = cls.new(imported.env, imported.config, 0, None, ranks, is_imported=True)
            core.policy.codec.mask_columns = []  # to SB3, that entry is a plain input
            imported.fill(core.policy)
            core.envs.record.replaces_vec_normalize = imported.replaces_vec_normalize
            return core
        state = read_checkpoint(path)
        if vec_normalize is not None:
            raise UsageError(f"{path} holds its own normalisers, so it takes no vec_normalize=")
        return cls.from_state(state, path, env, settings, module, allow_import, ranks)

    @classmethod
    def from_state(
        cls,
        state: dict[str, Any],
        path: Path,
        env: EnvLike | None,
        settings: Mapping[str, Any],
        module: Any,
        allow_import: bool,
        ranks: Ranks,
    ) -> Self:
        """`path` is what errors call the state."""
        try:
            config = changed_config(state, settings)
            if "env_kwargs" not in settings:
                config = config.replace(env_kwargs=kwargs_for(env, state["env"], config.env_kwargs))
            envs, are_others = _saved_envs(state, env, config, settings, allow_import)
            policy = blank_policy(state, config, module, allow_import, path)
            if policy.design.reads_sets and envs.source and (are_others or env is not None):
                saved, policy = policy, for_env(policy, envs.describe(envs.source_for(config)))
                are_others |= policy is not saved
            core = cls(envs, policy, state["seed"], ranks)
            core.training.load_state(name_tensors(state, policy))
            core.eval_seed = whole("eval_seed", state["eval_seed"])
            core.predict_rng.bit_generator.state = state["predict_random"]
            for each in policy, *core.self_play.snapshots:
                if not math.isfinite(each.weight_norm()):
                    raise damaged(path, "(a weight is NaN or infinite)")
        except UsageError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            if is_from_users_code(error):
                raise
            raise damaged(path, f"({error!r:.200})") from error
        envs.paused.may_differ = env is not None and env != state["env"]
        if are_others:
            envs.paused = Paused()
            core.self_play.stakes = Stakes()
        return core

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {
            "seed": self.seed,
            "eval_seed": self.eval_seed,
            "config": self.policy.config.stored(),
            **describe_policy(self.policy),
            "predict_random": self.predict_rng.bit_generator.state,
            **self.training.save_state(),
        }

    def source(self) -> EnvSource:
        """Where the training envs come from."""
        return self.envs.source_for(self.policy.config)

    @property
    def plays_a_game(self) -> bool:
        return bool(self.policy.roster.agents)

    def opponent(self, choice: str = "auto") -> Literal["random"] | None:
        """Whom a value of `eval_opponent` stands for."""
        is_contest = choice == "auto" and self.self_play.is_zero_sum
        return "random" if choice == "random" or is_contest else None


def _saved_envs(
    state: Mapping[str, Any],
    replacement: EnvLike | None,
    config: PPOConfig,
    settings: Mapping[str, Any],
    allow_import: bool,
) -> tuple[EnvOwner, bool]:
    """A checkpoint's envs, and whether they are known to differ from those whose state it holds.

    `config` is the checkpoint's, with the user's `settings` on top.
    """
    saved_wrappers = () if "env_wrapper" in settings else config.env_wrapper
    record = EnvRecord.load(state, replacement, saved_wrappers, allow_import)
    changed = differences(PPOConfig.from_stored(state["config"]).stored(), config)
    is_remade = "env_kwargs" in changed or "env_wrapper" in changed
    env = state["env"] if replacement is None else replacement
    if record.replaces_vec_normalize:
        env = without_vec_normalize(env)
    source = None if env is None else EnvSource.from_config(env, config, loading=not is_remade)
    has_other_id = None not in (record.id, state["env"]) and record.id != state["env"]
    return EnvOwner(source, record), has_other_id or is_remade or "n_envs" in changed
