"""Learning and speed on PettingZoo's envs.

python benchmarks/multiagent.py learning [TASK ...] [--seeds N ...] [--write]
python benchmarks/multiagent.py speed [--write]

Learning runs stay in runs/benchmarks, so a stopped one resumes and a finished one is not repeated.
"""

import argparse
import json
import statistics
import sys
import zlib
from functools import partial

import numpy as np
from pettingzoo.utils import aec_to_parallel
from reporting import ROOT, publish, table

import trustclip as tc
from trustclip.envs.games.seating import takes_turns
from trustclip.envs.making import make_by_id
from trustclip.settings.config import preset_values

TICTACTOE = "pettingzoo:classic/tictactoe-v3"
CONNECT_FOUR = "pettingzoo:classic/connect_four-v3"
SPREAD = "mpe2:mpe/simple_spread-v4"
# Task -> its id, and for each figure the bounds on its median.
TASKS = {
    "tic-tac-toe": (
        TICTACTOE,
        {"win_rate": (0.85, None), "loss_rate": (None, 0.02), "lines_lost": (None, None)},
    ),
    "connect-four": (CONNECT_FOUR, {"win_rate": (0.95, None), "loss_rate": (None, None)}),
    "simple-spread": (SPREAD, {"mean_return": (-18, None)}),
}
GAMES, EVALUATION_SEED = 1000, 12345


def unchecked(env_id):
    """The same env without PettingZoo's checking wrappers, which take up to half of its time."""
    env = make_by_id(env_id, 1, {})
    return env.unwrapped if takes_turns(env) else aec_to_parallel(env.unwrapped)


def lines_lost(agent):
    """Of all the games of tic-tac-toe that can be played against the agent, how many it loses."""
    env = unchecked(TICTACTOE)

    def lost(own, moves):
        env.reset()
        for move in moves:
            env.step(move)
        observation, _, ended, _, _ = env.last()
        if ended:
            return int(env.rewards[own] < 0)
        legal = np.flatnonzero(observation["action_mask"])
        choices = [agent.predict(observation)] if env.agent_selection == own else legal
        return sum(lost(own, [*moves, move]) for move in choices)

    return sum(lost(own, []) for own in env.possible_agents)


def figures_of(task, seed):
    env = TASKS[task][0]
    preset = zlib.crc32(json.dumps(preset_values(env), sort_keys=True).encode())
    folder = ROOT / "runs" / "benchmarks" / f"{task}-{preset:08x}-seed-{seed}"
    kept = folder / "figures.json"
    if not kept.exists():
        make = partial(unchecked, env)
        if folder.exists():
            agent = tc.Run(folder).resume(make).agent
        else:
            settings = {"steps": preset_values(env)["n_timesteps"], "seed": seed, "out": folder}
            agent = tc.train(make, tc.PPOConfig.preset(env), eval_episodes=0, **settings).agent
        opponent = None if env == SPREAD else "random"
        result = agent.evaluate(GAMES, env=env, opponent=opponent, seed=EVALUATION_SEED)
        figures = {"steps": agent.steps, "mean_return": result.mean_return, **result.rates}
        figures |= {"lines_lost": lines_lost(agent)} if env == TICTACTOE else {}
        kept.write_text(json.dumps(figures))
    return json.loads(kept.read_text())


def learning(options):
    rows = []
    for task in options.tasks or TASKS:
        runs = [figures_of(task, seed) for seed in options.seeds]
        for name, (lowest, highest) in TASKS[task][1].items():
            values = [run[name] for run in runs]
            median, target, met = statistics.median(values), "", ""
            if lowest is not None:
                target, met = f"at least {lowest}", "yes" if median >= lowest else "NO"
            if highest is not None:
                target, met = f"at most {highest}", "yes" if median <= highest else "NO"
            rows.append([
                task, f"{runs[0]['steps']:,}", len(runs), name.replace("_", " "), f"{median:.4g}",
                f"{min(values):.4g} to {max(values):.4g}", target, met,
            ])  # fmt: skip
    header = ["task", "steps", "seeds", "figure", "median", "range", "target", "met"]
    publish("multiagent-learning", table(header, rows), options.write)
    return any("NO" in row for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["learning", "speed"])
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    return learning(options)


if __name__ == "__main__":
    sys.exit(main())
