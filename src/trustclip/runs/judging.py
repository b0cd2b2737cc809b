"""Holds a run's closing evaluation against baselines, once the run is safely saved."""

import contextlib
import math

from trustclip.agent.evaluation import Evaluation
from trustclip.agent.ppo import PPO
from trustclip.diagnosis.advice import advise
from trustclip.diagnosis.baselines import Baselines
from trustclip.diagnosis.verdict import Verdict
from trustclip.runs import evaluations
from trustclip.runs.loop import RunLoop, RunSetup
from trustclip.runs.records.logs import read_metrics
from trustclip.runs.records.verdicts import write_verdict

_FEWEST_STEPS = 4000  # a shorter run only tries something out


def judge(setup: RunSetup, loop: RunLoop) -> None:
    """Write the run's verdict, if it gets one. Every rank must call this."""
    agent, rules = loop.agent, setup.objects.baselines
    is_scored = loop.score is not None and math.isfinite(loop.score) and setup.config.eval_episodes
    # A run that had already ended keeps its verdict, unless it is given `baselines`.
    is_wanted = rules is not None or (loop.evaluation and agent.steps >= _FEWEST_STEPS)
    if not (is_scored and is_wanted):
        return
    obstacle = _obstacle(setup, loop)
    agent.close()  # rank 0 cannot do that alone
    if setup.ranks.rank == 0 and obstacle:
        write_verdict(setup.folder, Verdict(left_out={"all baselines": obstacle}))
    elif setup.ranks.rank == 0:
        with contextlib.suppress(KeyboardInterrupt), setup.signals.at_once():
            write_verdict(setup.folder, _verdict(setup, agent, loop.evaluation))
    agent.close()
    setup.ranks.gather(None)  # any rank may now read it


def _obstacle(setup: RunSetup, loop: RunLoop) -> str | None:
    """Why no baseline can play, if none can."""
    agent, env = loop.agent, setup.objects.eval_env
    if loop.is_scored_by_training:
        return "this run plays no evaluations"
    envs = agent.core.envs
    can_reset = envs.describe(envs.source_for(agent.config, env)).can_reset
    return None if can_reset else "this env cannot play an episode again"


def _verdict(setup: RunSetup, agent: PPO, evaluation: Evaluation | None) -> Verdict:
    core, env = agent.core, setup.objects.eval_env
    config = setup.config.replace(**dict(agent.config))  # a callback may change it
    source = core.envs.source_for(agent.config, env)
    evaluation = evaluation or evaluations.evaluate_as_set(agent, config, env, config.eval_episodes)
    match = core.match(source, evaluations.opponent_of(agent, config))
    baselines = Baselines(core, source, evaluation, match.for_a_baseline())
    verdict = baselines.play(setup.objects.baselines or {})
    if agent.steps:
        own = config.of_group(core.trainer.groups[0].name)
        verdict.advice = advise(verdict, read_metrics(setup.folder), own, core.policy.codec)
    return verdict
