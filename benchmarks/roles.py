"""A policy for each role, with no settings: mpe2's simple_tag and simple_speaker_listener.

python benchmarks/roles.py [TASK ...] [--seeds N ...] [--write]

Results stay in runs/benchmarks/roles.jsonl, so one that is there is not measured again.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
from functools import partial

import numpy as np
from reporting import ROOT, Results, publish, table
from sides.fast_tag import FastTag, check_against_mpe2, real_tag

import trustclip as tc

sys.path.append(str(ROOT / "examples"))
from tag import GROUPS, chase, flee

GAMES, EVALUATION_SEED = 300, 10_000
SPEAKER_LISTENER = "mpe2:mpe/simple_speaker_listener-v4"


def trained(env, steps, seed, **settings):
    with tempfile.TemporaryDirectory() as out:
        run = {"out": out, "eval_episodes": 0, "progress": False}
        return tc.train(env, steps=steps, seed=seed, **run, **settings).agent


def returns(predators, prey):
    """Each group's, on mpe2's own env."""
    table_only = tc.PPO(real_tag, tc.PPOConfig(groups=GROUPS, n_envs=8))
    fixed = {"predators": predators, "prey": prey}
    return table_only.evaluate(GAMES, seed=EVALUATION_SEED, fixed=fixed).groups


def scripts(seed):
    against_random = returns(chase, "random")
    return {
        "scripted predators, against random prey": against_random["predators"],
        "random prey, against scripted predators": against_random["prey"],
        "scripted prey, against scripted predators": returns(chase, flee)["prey"],
    }


def prey(seed):
    agent = trained(FastTag, 200_000, seed, groups=GROUPS, fixed={"predators": chase})
    return {"prey, against scripted predators": returns(chase, agent)["prey"]}


def predators(seed, steps=600_000):
    agent = trained(FastTag, steps, seed, groups=GROUPS, fixed={"prey": "random"})
    return {"predators, against random prey": returns(agent, "random")["predators"]}


def sb3_predators(seed):
    from sides.side_tag import train_sb3_predators

    script = train_sb3_predators(600_000, seed)
    return {"SB3's predators, against random prey": returns(script, "random")["predators"]}


def both(seed):
    """Each side of both agents meets the padded one's other side, and a player new to both."""
    roles = trained(FastTag, 800_000, seed, groups=GROUPS)
    shared = trained(partial(FastTag, padded=True), 800_000, seed)

    def padded(observation, agent):
        return shared.predict(np.pad(observation, (0, 16 - len(observation))))

    alone = returns(padded, padded)
    return {
        "own predators, against the padded prey": returns(roles, padded)["predators"],
        "padded predators, against the padded prey": alone["predators"],
        "own prey, against the padded predators": returns(padded, roles)["prey"],
        "padded prey, against the padded predators": alone["prey"],
        "own predators, against random prey": returns(roles, "random")["predators"],
        "padded predators, against random prey": returns(padded, "random")["predators"],
        "own prey, against scripted predators": returns(chase, roles)["prey"],
        "padded prey, against scripted predators": returns(chase, padded)["prey"],
    }


def speaker_listener(seed):
    agent = trained(SPEAKER_LISTENER, 400_000, seed)
    evaluate = partial(agent.evaluate, GAMES, seed=EVALUATION_SEED)
    return {
        "speaker and listener": evaluate().mean_return,
        "that listener, with a random speaker": evaluate(fixed={"speaker": "random"}).mean_return,
    }


# Task -> its function, and the decisions that it learns from.
TASKS = {
    "scripts": (scripts, 0),
    "prey": (prey, 200_000),
    "predators": (predators, 600_000),
    "longer": (partial(predators, steps=2_000_000), 2_000_000),
    "sb3": (sb3_predators, 600_000),
    "both": (both, 800_000),
    "speaker": (speaker_listener, 400_000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    results, rows = Results(ROOT / "runs" / "benchmarks" / "roles.jsonl"), []
    check_against_mpe2(chase)
    for seed, task in itertools.product(options.seeds, options.tasks or TASKS):
        measure, steps = TASKS[task]
        if not results.find(task=task, seed=(own := seed if steps else 0)):
            results.add(task=task, seed=own, figures=measure(own))
    for task, (_, steps) in TASKS.items():
        runs = [each["figures"] for each in results.by_seed(task=task)]
        for name in runs[0] if runs else ():
            values = [run[name] for run in runs]
            spread = f"{min(values):.1f} to {max(values):.1f}" if len(values) > 1 else ""
            cost = [f"{steps:,}", len(runs)] if steps else ["", ""]
            rows.append([name, *cost, f"{statistics.median(values):.1f}", spread])
    header = ["who", "decisions", "seeds", "median return", "range"]
    publish("roles", table(header, rows), options.write)


if __name__ == "__main__":
    main()
