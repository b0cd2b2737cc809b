"""An agent's working parts. `PPO` is their public face, and runs and reports use them directly."""

import math
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from trustclip.agent.fitting import fitted, with_groups
from trustclip.checkpoints.changes import (
    changed_config,
    differences,
    group_states,
    kwargs_for,
    with_only,
)
from trustclip.checkpoints.env import EnvRecord
from trustclip.checkpoints.files import damaged, read_checkpoint
from trustclip.checkpoints.migrations import name_tensors
from trustclip.checkpoints.policy import blank_policy, describe_policy
from trustclip.checkpoints.sb3.files import is_sb3_file
from trustclip.checkpoints.sb3.importing import Sb3Import
from trustclip.checkpoints.sb3.wrappers import without_vec_normalize
from trustclip.envs.adapters.base import Description
from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.adapters.pettingzoo.table import part_of
from trustclip.envs.sources.source import EnvLike, EnvSource
from trustclip.envs.stepping.step_limit import StepLimit
from trustclip.errors import UsageError, is_from_users_code
from trustclip.games.matches import Match
from trustclip.games.planning import plan_match
from trustclip.games.roles import Roles, groups_for, learning_groups
from trustclip.games.self_play import SelfPlay
from trustclip.games.stakes import Stakes
from trustclip.loop.envs import EnvOwner, derived_seed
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
    """An agent's policies, its envs and its training."""

    def __init__(self, envs: EnvOwner, roles: Roles, seed: int, ranks: Ranks) -> None:
        """Training starts afresh, from the policies' present weights."""
        self.envs = envs
        self.roles = roles
        self.policy = roles.first
        """In a game with several, that of the first group that learns."""
        self.seed = seed
        self.eval_seed = 0
        """Chooses the episodes of evaluations. Agents share it, so that their scores compare."""
        self.origin: Path | None = None
        """The run folder that it trains in, or what it was loaded from."""
        self.self_play = SelfPlay(roles)
        self.training = TrainingState(envs, roles, seed, ranks, self.self_play)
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
        recipe: Callable[[Description, str | None], Mapping[str, Any]] | None = None,
    ) -> Self:
        """If it `is_imported`, its weights are for the entries that `config` says.

        A `recipe` gives further settings, once the env has described itself. If a game has
        groups, it is asked for each, and told the name.
        """
        envs = EnvOwner.of(env, config)
        source = envs.source_for(config)
        found = envs.describe(source)
        if is_imported:
            envs.record.may_normalise = found.normalises_itself
        else:
            envs.record.refuse_self_normalising(found)
        groups = groups_for(config, found.roster) if isinstance(found.roster, Seating) else {}
        if not groups:
            config.refuse(config.names_with(Trait.NEEDS_GAME), "a PettingZoo env")
        elif len(groups) > 1:
            config = config.replace(groups=config.groups or groups)
        names = learning_groups(config, groups) if groups else [""]
        if module is not None and len(names) > 1:
            raise UsageError("groups cannot share a torch module: give module:function as policy")

        def seen_by(name: str, own: PPOConfig, game: Description) -> Description:
            return (
                part_of(game, groups[name], own.agent_index, own.critic_state) if groups else game
            )

        configs = {}
        for name in names:
            seen = seen_by(name, own := config.of_group(name), found)
            if recipe:
                own = own.replace(**recipe(seen, name if config.groups else None))
            configs[name] = fitted(own, seen, module, is_imported)
        config = with_groups(config, configs)
        seed = secrets.randbits(32) if seed is None else whole("seed", seed, highest=MOST_SEED)
        found = envs.describe(source, any(each.critic_state for each in configs.values()))
        policies = {}
        for number, name in enumerate(names):
            seen = seen_by(name, own := config.of_group(name), found)
            both = seen.policy_space, seen.action_space
            own_seed = derived_seed(seed, number) if number else seed
            kind = policy_kind(seen.policy_space, own, module)
            policies[name] = policy = make_policy(kind, *both, own, module, own_seed, seen.roster)
            refuse_if_rollout_too_large(policy, config.n_envs)
            if ranks.size > 1:
                policy.load_weights(ranks.gather(policy.weights())[0])
        core = cls(envs, Roles(policies, config, _roles_of), seed, ranks)
        core.self_play.table(found)  # so that a misfit is refused before a run has a folder
        return core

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
        else:
            state = read_checkpoint(path)
            if vec_normalize is not None:
                raise UsageError(f"{path} holds its own normalisers, so it takes no vec_normalize=")
            core = cls.from_state(state, path, env, settings, module, allow_import, ranks)
        core.origin = path.resolve()
        return core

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
            envs, is_other_env = _saved_envs(state, env, config, settings, allow_import)
            if config.groups:
                state = with_only(state, learning_groups(config, config.members))
            policies = {
                name: blank_policy(own, config.of_group(name), module, allow_import, path)
                for name, own in group_states(state).items()
            }
            if module is not None and len(policies) > 1:
                raise UsageError(f"{path} holds a policy for each group, so it takes no policy=")
            for name, saved in policies.items():
                if saved.design.reads_sets and envs.source and (is_other_env or env is not None):
                    seen, own = envs.describe(envs.source_for(config)), saved.config
                    if config.groups:
                        seen = part_of(seen, config.members[name], own.agent_index, False)
                    policies[name] = for_env(saved, seen)
                    is_other_env |= policies[name] is not saved
            core = cls(envs, Roles(policies, config, _roles_of), state["seed"], ranks)
            core.training.load_state(name_tensors(state, core.policy))
            core.eval_seed = whole("eval_seed", state["eval_seed"])
            core.predict_rng.bit_generator.state = state["predict_random"]
            for each in *policies.values(), *core.self_play.snapshots:
                if not math.isfinite(each.weight_norm()):
                    raise damaged(path, "(a weight is NaN or infinite)")
        except UsageError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            if is_from_users_code(error):
                raise
            raise damaged(path, f"({error!r:.200})") from error
        envs.paused.may_differ = env is not None and env != state["env"]
        core.self_play.stakes.is_of_other_env |= is_other_env
        before = PPOConfig.from_stored(state["config"])
        has_other_players = {*(before.fixed or ())} != {*(config.fixed or ())}
        if has_other_players:
            core.self_play.stakes = Stakes()
        if is_other_env or has_other_players or before.n_envs != config.n_envs:
            envs.paused = Paused()
        return core

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {
            "seed": self.seed,
            "eval_seed": self.eval_seed,
            "config": self.roles.config.stored(),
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
        is_contest = choice == "auto" and self.self_play.stakes.is_contest
        return "random" if choice == "random" or is_contest else None

    def step_limit(self, source: EnvSource, given: int | None = None) -> StepLimit:
        if given is not None:
            return StepLimit(cut_at=given, wait=given)
        progress = self.trainer.progress
        mean_length = progress.steps // progress.episodes if progress.episodes else 0
        return StepLimit.usual(self.envs.describe(source).time_limit, mean_length)

    def match(
        self,
        source: EnvSource,
        opponent: Any = None,
        fixed: Mapping[str, Any] | None = None,
        policy: Policy | None = None,
    ) -> Match:
        """Who plays what in an evaluation on these envs: see `plan_match`."""
        game = self.envs.describe(source)
        return plan_match(self.roles, self.self_play.stakes, game, opponent, fixed, policy)


def _roles_of(who: Any) -> Roles:
    """Of a `PPO`, or of the agent at a path."""
    core = (
        Core.load(Path(who), None, {"device": "auto"}, None, False)
        if isinstance(who, str)
        else who.core
    )
    return core.roles


def _saved_envs(
    state: Mapping[str, Any],
    replacement: EnvLike | None,
    config: PPOConfig,
    settings: Mapping[str, Any],
    allow_import: bool,
) -> tuple[EnvOwner, bool]:
    """A checkpoint's envs, and whether they are known to be of another env than it trained on.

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
    return EnvOwner(source, record), has_other_id or is_remade
