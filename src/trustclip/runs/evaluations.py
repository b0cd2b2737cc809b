"""When a run is evaluated, against whom, and what is said of the result."""

from typing import Literal

from trustclip.agent.evaluation import Evaluation
from trustclip.agent.ppo import PPO
from trustclip.envs.episodes import return_key
from trustclip.envs.source import EnvLike
from trustclip.runs.signals import StopSignals
from trustclip.settings.config import RunConfig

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
    own = agent.core.env
    return agent.core.source().is_ready and own.is_taken_by(
        own.for_evaluation(agent.config, env, None)
    )


def evaluate_as_set(
    agent: PPO, config: RunConfig, env: EnvLike | None, episodes: int
) -> Evaluation:
    """A run and a trial of a search are both scored by this."""
    limit, opponent = config.eval_max_episode_steps, opponent_of(agent, config)
    return agent.evaluate(episodes, max_episode_steps=limit, env=env, opponent=opponent)


def play(
    agent: PPO, config: RunConfig, env: EnvLike | None, signals: StopSignals
) -> Evaluation | None:
    """None if a signal cuts it short."""
    try:
        with signals.at_once():
            return evaluate_as_set(agent, config, env, config.eval_episodes)
    except KeyboardInterrupt:
        return None
    except Exception as error:
        error.add_note(_WITHOUT_EVALUATING)
        raise


def shown_info(evaluation: Evaluation) -> dict[str, float]:
    """What is printed beside the mean return."""
    info = evaluation.rates | evaluation.mean_info
    seats = {return_key(name): each.mean_return for name, each in evaluation.seats.items()}
    if not evaluation.had_opponent and len({*seats.values()}) > 1:
        info |= seats  # their mean hides how each did
    return info
