"""`compare`: plays runs, checkpoints and folders of seeds on the same episodes."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trustclip.agent.evaluation import Evaluation, evaluate
from trustclip.agent.ppo import PPO
from trustclip.checkpoints.changes import differences
from trustclip.checkpoints.files import LAST, read_checkpoint
from trustclip.diagnosis.actors import RANDOM, Rule, check_rules, rule_actor, unscaled
from trustclip.diagnosis.comparison import Comparison
from trustclip.diagnosis.tournament import Tournament
from trustclip.envs.sources.making import is_env
from trustclip.envs.sources.source import EnvLike
from trustclip.errors import UsageError
from trustclip.games.matches import Match
from trustclip.loop.envs import derived_seed
from trustclip.runs.records.folder import SEEDS, read_config, seed_folders
from trustclip.runs.run import Run
from trustclip.runs.starts import copy_of_module, env_function_of
from trustclip.runs.tournaments import as_fixed, play_tournament
from trustclip.settings.config import MOST_EPISODES
from trustclip.settings.kinds import whole
from trustclip.settings.run_config import RunConfig

PathName: TypeAlias = str | os.PathLike[str]

# Not the episodes of a run's evaluations, which chose its best checkpoint.
_SEED = derived_seed(*b"compare")
_WITHOUT: dict[str, Any] = {"env_kwargs": {}, "env_wrapper": ()}
"""The settings that make one env another, and their values that leave it as it is."""
_NAME_AN_ENV = "name the env that all are to play, with --env (in Python, env=)"


def compare(
    runs: PathName | Iterable[PathName],
    episodes: int = 100,
    env: EnvLike | None = None,
    baselines: Mapping[str, Any] | None = None,
    *,
    allow_import: bool = False,
) -> Comparison:
    """Play agents on the same episodes, and say which is best: see `docs/runs.md`.

    Args:
        runs: finished runs, folders of seeds or checkpoints. Each is named by its path.
        episodes: how many greedy episodes each agent plays.
        env: replaces the runs' own. It is needed if theirs differ, or have no id.
        baselines: functions from an observation to an action, by name. They can win too. In a
            game, each is a function(observation, agent), or a dict of those by group.
        allow_import: whether modules that the runs' files name may be imported.

    Returns:
        Each side's `returns`, and the `winner`. Print it for the verdict in words. In a game with
        opposed sides they play each other, and it also has a `cross_table` and `ratings`.
    """
    listed = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
        raise UsageError("name the runs, folders of seeds or checkpoints to compare")
    rules = baselines or {}
    check_rules(rules, taken_names=())
    sides = [(os.fspath(each), _seeds_of(each)) for each in listed]
    return compare_sides(sides, episodes, env, rules, allow_import)


def compare_sides(
    sides: Sequence[tuple[str, Sequence[PathName]]],
    episodes: int,
    env: EnvLike | None,
    baselines: Mapping[str, Rule],
    allow_import: bool,
) -> Comparison:
    """Each side is a name, and a run folder or a checkpoint for each of its seeds."""
    episodes = whole("episodes", episodes, 2, MOST_EPISODES)
    names = [*(name for name, _ in sides), *baselines]
    _refuse_repeats(names)
    _refuse_repeats([_checkpoint_of(each) for _, seeds in sides for each in seeds])
    entrants = [_enter(name, each, env, allow_import) for name, seeds in sides for each in seeds]
    left_out = _settle_env(entrants, is_given=env is not None)
    # An env that draws from a shared generator plays the same episodes only in the same company.
    fewest = min((each.agent.config for each in entrants), key=lambda config: config.n_envs)
    settings = {name: getattr(fewest, name) for name in ("n_envs", "n_workers", "async_envs")}
    if not is_env(env):  # a ready one is played as it is
        settings |= {name: _WITHOUT[name] for name in left_out}
    limits = [each.config.eval_max_episode_steps or 0 for each in entrants]
    limit = max(limits) if all(limits) else None
    notes = [f"all played without their own {name}" for name in left_out]
    for host in filter(_has_rivals, entrants):
        if RANDOM in names:
            raise UsageError(f"{RANDOM} stands for random moves, which always play: rename it")
        agents = {name: [x.agent for x in entrants if x.name == name] for name, _ in sides}
        with contextlib.closing(host.load(settings)) as agent:
            step_limit = agent.core.step_limit(agent.core.source(), limit)
            games, returns = play_tournament(agent, agents, baselines, episodes, _SEED, step_limit)
        return Tournament(returns, [*baselines, RANDOM], notes, games)

    results: dict[str, list[Evaluation]] = {name: [] for name in names}
    for each in entrants:
        with contextlib.closing(each.load(settings)) as agent:
            with _naming(each.name):
                played = agent.evaluate(episodes, seed=_SEED, max_episode_steps=limit)
            results[each.name].append(played)
            for name, rule in baselines.items() if each is entrants[0] else ():
                with _naming(name):
                    results[name].append(_play_rule(rule, agent, played))
    returns = {name: np.array([each.by_episode for each in results[name]]) for name in names}
    return Comparison(returns, [*baselines], notes)


def _has_rivals(entrant: "_Entrant") -> bool:
    return bool(
        entrant.agent.core.opponent(entrant.config.eval_opponent) or entrant.agent.config.fixed
    )


def _play_rule(rule: Rule, agent: PPO, played: Evaluation) -> Evaluation:
    """In the agent's place, on the episodes that it has `played`."""
    core, source = agent.core, agent.core.source()
    episodes = len(played.is_sound), played.seed, copy.copy(played.step_limit)
    if groups := core.roles.groups(core.envs.describe(source).roster.agents):
        match = core.match(source, fixed=as_fixed(rule, groups))
        return evaluate(match.policy or core.policy, core.envs, source, *episodes, match)
    actor_for, codec = partial(rule_actor, rule), unscaled(core.policy.codec)
    return evaluate(core.policy, core.envs, source, *episodes, Match(), True, actor_for, codec)


@contextlib.contextmanager
def _naming(side: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{side} cannot play: {error}") from error


class _Entrant(NamedTuple):
    """One agent of a side."""

    name: str
    agent: PPO
    config: RunConfig
    """Its run's, which says how it is evaluated."""
    load: Callable[[Mapping[str, Any]], PPO]
    """Gives the agent anew, with other settings."""


def _enter(name: str, source: PathName, env: EnvLike | None, allow_import: bool) -> _Entrant:
    path, module = Path(source).absolute(), None  # an env may change the working directory
    config = _finished_run(Path(source)) if path.is_dir() else RunConfig()
    if isinstance(source, Run):
        allow_import |= source._allow_import
        if held := source._agent:  # it has what no file can hold
            env, module = env_function_of(held) if env is None else env, copy_of_module(held)

    def load(settings: Mapping[str, Any]) -> PPO:
        return PPO.load(
            path, env, settings=settings, policy=module, device="auto", allow_import=allow_import
        )

    (agent := load({})).close()
    return _Entrant(name, agent, config, load)


def _seeds_of(source: PathName) -> list[PathName]:
    if not Path(source, SEEDS).exists():
        return [source]
    folders = seed_folders(Path(source))
    missing = [seed for seed, folder in folders.items() if not (folder / LAST).exists()]
    if missing or not folders:
        raise UsageError(f"{os.fspath(source)} has seeds that have not trained: resume it")
    return [*folders.values()]


def _finished_run(folder: Path) -> RunConfig:
    config = read_config(folder, allow_import=True)  # only read here, never imported
    state = read_checkpoint(folder)
    steps = state["progress"]["steps"]
    score, target = state.get("eval_return"), config.target_return
    has_reached_target = score is not None and target is not None and score >= target
    if not (steps >= config.n_timesteps or has_reached_target or state.get("stopped")):
        raise UsageError(
            f"{folder} is unfinished, at {steps:,} of {config.n_timesteps:,} steps: resume it, or "
            f"compare its {LAST}"
        )
    return config


def _checkpoint_of(source: PathName) -> Path:
    path = Path(source).resolve()
    return path / LAST if path.is_dir() else path


def _refuse_repeats(names: Sequence[object]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"{name} is in the comparison twice: name each side once")


def _settle_env(entrants: Sequence[_Entrant], is_given: bool) -> list[str]:
    """Stop unless all would play one env. Gives the settings to leave out of one that is given."""
    first = entrants[0]
    left_out: dict[str, None] = {}
    stored = first.agent.config.stored()
    for each in entrants:
        ours, theirs = first.agent.core.envs.source, each.agent.core.envs.source
        if ours is None or theirs is None:
            raise UsageError(f"the env of {each.name} has no id: {_NAME_AN_ENV}")
        changed = differences({name: stored[name] for name in _WITHOUT}, each.agent.config)
        if not is_given and (ours.env != theirs.env or changed):
            what = " and ".join(changed) if ours.env == theirs.env else "envs"
            raise UsageError(f"{first.name} and {each.name} have different {what}: {_NAME_AN_ENV}")
        left_out |= dict.fromkeys(changed)
    return [*left_out]
