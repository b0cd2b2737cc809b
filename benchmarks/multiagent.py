"""Learning and speed on PettingZoo's envs.

python benchmarks/multiagent.py learning [TASK ...] [--seeds N ...] [--write]
python benchmarks/multiagent.py speed|rollout [--write]

Learning runs stay in runs/benchmarks, so a stopped one resumes and a finished one is not repeated.
"""

import argparse
import json
import statistics
import sys
import time
import zlib
from contextlib import ExitStack
from functools import partial

import numpy as np
import pettingzoo
from pettingzoo.utils import aec_to_parallel
from reporting import ROOT, machine, publish, table

import trustclip as tc
from trustclip.envs.adapters.pettingzoo.seating import takes_turns
from trustclip.envs.sources.making import make_by_id
from trustclip.settings.presets import preset_values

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


def median_rates(sides, rounds):
    """Decisions a second. The sides take turns, after a round to warm up."""
    rates = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name, side in sides.items():
            time.sleep(0.05)  # the last side's threads spin for a while before they sleep
            start = time.perf_counter()
            rates[name].append(side() / (time.perf_counter() - start))
    return {name: statistics.median(each[1:]) for name, each in rates.items()}


def training_row(label, settings):
    from sides.side_games import our_training, sb3_training

    make, sides = partial(make_by_id, SPREAD, 1, {}), {}
    with ExitStack() as stack:
        for n_processes in 1, 2:
            n_workers = n_processes if n_processes > 1 else None
            sides["ours", n_processes] = our_training(make, settings, n_workers)
            by_threads = stack.enter_context(sb3_training(make, settings, n_processes))
            for n_threads, side in enumerate(by_threads, 1):
                sides["SB3", n_processes, n_threads] = side
        rates = median_rates(sides, rounds=5)
    ours = [rates["ours", n] for n in (1, 2)]
    theirs = [max(rates["SB3", n, 1], rates["SB3", n, 2]) for n in (1, 2)]
    return [label, *(f"{rate:,.0f}" for rate in ours + theirs), f"{max(ours) / max(theirs):.1f}x"]


def rollout_row(label, make):
    from sides.side_games import bare_env, our_rollout

    config = tc.PPOConfig.preset(TICTACTOE, snapshot_share=0)
    bare = bare_env(make, config.n_envs * config.n_steps)
    rates = median_rates({"ours": our_rollout(make, config), "bare": bare}, rounds=15)
    microseconds = [f"{1e6 / rates[name]:.0f}" for name in ("ours", "bare")]
    return [label, *microseconds, f"{rates['bare'] / rates['ours']:.2f}x"]


def speed(options):
    preset = tc.PPOConfig.preset(SPREAD)
    sizes = {name: getattr(preset, name) for name in ("n_envs", "n_steps")}
    own = {name: getattr(preset, name) for name in ("batch_size", "n_epochs")}
    training = [
        training_row("SB3's defaults: 64 rows, 10 epochs", sizes),
        training_row(
            f"the preset's: {preset.batch_size} rows, {preset.n_epochs} epochs", sizes | own
        ),
    ]
    sides = [f"{name}, {n}" for name in ("trustclip", "SB3") for n in ("1 process", "2 workers")]
    header = ["simple_spread, steps a second", *sides, "best against best"]
    publish_timings("multiagent-speed", table(header, training), options.write)


def rollout(options):
    rows = [
        rollout_row("as registered", partial(make_by_id, TICTACTOE, 1, {})),
        rollout_row("without PettingZoo's checking wrappers", partial(unchecked, TICTACTOE)),
    ]
    header = ["tic-tac-toe, µs a move", "our rollout", "the bare env", "ratio"]
    publish_timings("multiagent-rollout", table(header, rows), options.write)


def publish_timings(section, results, write):
    publish(section, f"On {machine()}, PettingZoo {pettingzoo.__version__}.\n\n{results}", write)


def main():
    parts = {"learning": learning, "speed": speed, "rollout": rollout}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    return parts[options.part](options)


if __name__ == "__main__":
    sys.exit(main())
