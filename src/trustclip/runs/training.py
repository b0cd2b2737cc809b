"""Trains one agent in a run folder. Whatever ends that, the last finished iteration is saved."""

import contextlib
import math
from typing import NamedTuple

from trustclip.agent.ppo import PPO
from trustclip.checkpoints.files import BEST, GOOD, LAST, read_checkpoint
from trustclip.errors import UsageError
from trustclip.runs.agents import changes_rate, new_agent, resumed_agent
from trustclip.runs.judging import judge
from trustclip.runs.loop import RunLoop, RunSetup, Status
from trustclip.runs.records.checkpoints import where_to_resume
from trustclip.runs.records.folder import claimed
from trustclip.runs.records.logs import has_rows
from trustclip.runs.starts import begin_run_of, clone, say_groups


class Outcome(NamedTuple):
    """How a run ended."""

    status: Status
    eval_return: float | None
    """From the evaluation after the last iteration, if there was one."""
    summary: str
    signalled: bool = False
    """A signal may come in the last iteration, and must still stop whatever would follow."""


def train_to_the_end(setup: RunSetup, new: bool) -> tuple[PPO, Outcome]:
    """From the start, or from the folder's last checkpoint. Every rank must call this."""
    setup.folder = setup.folder.absolute()  # a simulator may change the working directory
    with setup.stack as stack:
        stack.enter_context(setup.signals)
        stack.enter_context(setup.progress.following(setup.config.n_timesteps))
        loop = _start(setup) if new else _resume(setup)
        agent, has_work = loop.agent, loop.status is None
        try:
            if has_work:
                loop.run()
            status = loop.status or "interrupted"
            loop.checkpoints.save()
            agent.close()
        except BaseException as error:
            # Save with the envs' state if they can give it, and only then close them.
            loop.checkpoints.save_after(error)
            with contextlib.suppress(Exception):  # the first error is the one to show
                agent.close()
            if loop.checkpoints.is_behind or not isinstance(error, KeyboardInterrupt):
                raise
            status = "interrupted"
        if status != "interrupted":
            judge(setup, loop)
    score = None if loop.score is None or math.isnan(loop.score) else loop.score
    return agent, Outcome(status, score, loop.summary(status), setup.signals.received)


def _start(setup: RunSetup) -> RunLoop:
    # Building the agent checks the env and the settings, before any file is written.
    agent = _make_agent(setup)
    setup.config = setup.config.replace(**dict(agent.config))
    say_groups(agent, setup.progress)
    if setup.ranks.rank == 0:
        setup.stack.enter_context(claimed(setup.folder))
        setup.config = begin_run_of(agent, setup.folder, setup.config, setup.objects, None)
    return RunLoop(setup, agent, {})


def _resume(setup: RunSetup) -> RunLoop:
    folder = setup.folder
    if setup.ranks.rank == 0:
        setup.stack.enter_context(claimed(folder))
    if (folder / LAST).exists():
        return _resume_from_checkpoint(setup)
    if (folder / BEST).exists() or has_rows(folder):
        spare = BEST if (folder / BEST).exists() else GOOD
        raise UsageError(f"{folder} has no {LAST}; to go on from {spare}, copy it to that name")
    return RunLoop(setup, _make_agent(setup), {})


def _make_agent(setup: RunSetup) -> PPO:
    agent = new_agent(setup.config, setup.objects, setup.ranks)
    if setup.config.demonstrations:
        with setup.signals.at_once():
            setup.progress.say(str(clone(agent, setup.config)))
    return agent


def _resume_from_checkpoint(setup: RunSetup) -> RunLoop:
    folder, config = setup.folder, setup.config
    last = read_checkpoint(folder / LAST)
    name, state = where_to_resume(folder, last, changes_rate(last, config), setup.ranks.size)
    agent = resumed_agent(folder / name, state, config, setup.objects, setup.ranks)
    loop = RunLoop(setup, agent, state)
    if name != LAST:
        loop.checkpoints.go_back(last, name)
        setup.progress.say(f"going back to {name}, at {agent.steps:,} steps")
    return loop
