"""When a run is evaluated, against whom, and what is said of the result."""

import contextlib
from typing import Literal

import numpy as np

from trustclip.agent.evaluation import Evaluation
from trustclip.agent.ppo import PPO
from trustclip.envs.sources.source import EnvLike
from trustclip.envs.stepping.batch import Episode
from trustclip.envs.stepping.episodes import return_key
from trustclip.runs.signals import StopSignals
from trustclip.settings.run_config import RunConfig

OF_TRAINING = "of training"
_EVAL_EVERY_FOR_TARGET = 10_000
_EVALUATIONS_OF_A_GAME = 10
_WITHOUT_EVALUATING = (
    "This was in an evaluation, which makes envs of its own; the run is saved. To do without "
    "evaluations, resume it with --eval-episodes 0 (in Python, eval_episodes=0, or give eval_env=)."
)


def opponent_of(agent: PPO, config: RunConfig) -> Literal["random"] | None:
    return agent.core.opponent(config.eval_opponent)


def steps_between_evaluations(agent: PPO, config: RunConfig) -> int | None:
    usual = None if config.target_return is None else _EVAL_EVERY_FOR_TARGET
    if opponent_of(agent, config):  # the return in training says nothing
        usual = usual or max(1, config.n_timesteps // _EVALUATIONS_OF_A_GAME)
    return config.eval_every or usual


def takes_training_envs(agent: PPO, env: EnvLike | None) -> bool:
    """Whether an evaluation on `env` would play in the ready env that training is using."""
    envs = agent.core.envs
    return agent.core.source().is_ready and envs.is_training_env(envs.source_for(agent.config, env))


def would_disturb_training(agent: PPO, config: RunConfig, env: EnvLike | None) -> bool:
    """Whether evaluations would interrupt training in an env that cannot be put back as it was."""
    core = agent.core
    if core.plays_a_game:  # its return in training is no substitute
        return False
    if not (steps_between_evaluations(agent, config) and takes_training_envs(agent, env)):
        return False
    if not core.envs.describe(core.source()).can_reset:
        return True
    return core.training.open_envs().envs.driver.save_state() is None


class TrainingScore(Evaluation):
    """Training's latest episodes in the place of an evaluation. Its means are those of the log."""

    means: dict[str, float]

    @property
    def mean_info(self) -> dict[str, float]:
        return self.means

    @property
    def basis(self) -> str:
        return f"over the latest {self.episodes} episodes {OF_TRAINING}"


def score_of_training(agent: PPO) -> TrainingScore | None:
    """None until every env has finished an episode. Every rank must call this."""
    core = agent.core
    ranks = core.trainer.ranks.gather(core.training.open_envs().recent)
    if not all(each.results.counts.all() for each in ranks):  # the quickest would speak for all
        return None
    episodes = [
        Episode(rank * len(each.results.counts) + int(env), score, int(length), {})
        for rank, each in enumerate(ranks)
        for env, score, length in each.results.rows().tolist()
    ]
    result = TrainingScore.of(episodes)
    infos = [each.info_means() for each in ranks]
    given = {key: np.concatenate([each[key] for each in infos]) for key in infos[0]}
    result.means = {key: float(values.mean()) for key, values in given.items() if len(values)}
    return result


def evaluate_as_set(
    agent: PPO, config: RunConfig, env: EnvLike | None, episodes: int
) -> Evaluation:
    """A run and a trial of a search are both scored by this."""
    limit, opponent = config.eval_max_episode_steps, opponent_of(agent, config)
    return agent.evaluate(episodes, max_episode_steps=limit, env=env, opponent=opponent)


def play(
    agent: PPO, config: RunConfig, env: EnvLike | None, signals: StopSignals
) -> Evaluation | None:
    """Evaluate on rank 0, or give None if a signal cuts that short. Every rank must call this."""
    ranks, evaluation = agent.core.trainer.ranks, None
    borrows = takes_training_envs(agent, env)  # rank 0 cannot set those aside alone
    with agent.core.envs.set_aside() if borrows else contextlib.nullcontext():
        if ranks.rank == 0:
            try:
                with contextlib.suppress(KeyboardInterrupt), signals.at_once():
                    evaluation = evaluate_as_set(agent, config, env, config.eval_episodes)
            except Exception as error:
                error.add_note(_WITHOUT_EVALUATING)
                raise
    of_ranks: list[Evaluation | None] = ranks.gather(evaluation)
    return of_ranks[0]


def shown_info(evaluation: Evaluation) -> dict[str, float]:
    """What is printed beside the mean return."""
    info = evaluation.rates | evaluation.mean_info
    seats = {return_key(name): each.mean_return for name, each in evaluation.seats.items()}
    if len(evaluation.groups) > 1:
        info |= {return_key(name): x for name, x in evaluation.groups.items() if not np.isnan(x)}
    elif not evaluation.rates and len({*seats.values()}) > 1:
        info |= seats  # their mean hides how each did
    return info
