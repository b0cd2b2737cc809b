"""What `mirror` gains on the Go1 of the example, and what students make of their teachers.

python benchmarks/teacher.py {cartpole,mirror,student} [--seeds 0 1 2]
"""

import argparse
import sys
import tempfile
import time
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from reporting import ROOT

import trustclip as tc

sys.path.insert(0, str(ROOT / "examples"))
import go1

CONFIG = go1.CONFIG.replace(learning_rate="lin_0.002")  # these runs are shorter than the example's
MIRROR_STEPS = 300_000
TEACHER_STEPS, TAUGHT_STEPS, STUDENT_STEPS, EPISODES = 1_000_000, 500_000, 2_000_000, 128
# It must work out its velocity from a history. With small rollouts, PPO's noise undoes its lessons.
STUDENT = {"frame_stack": 8, "net_arch": [256, 128], "n_steps": 64, "batch_size": "1/8"}

LEGS = [1, 0, 3, 2]  # front right and left change places, and so do the rear ones
JOINTS = [3 * leg + joint for leg in LEGS for joint in range(3)], [-1, 1, 1] * 4
VECTOR, SPIN, NUMBER = ([0, 1, 2], [1, -1, 1]), ([0, 1, 2], [-1, 1, -1]), ([0], [1])
COMMAND, CLOCK = ([0, 1, 2], [1, -1, -1]), ([0, 1], [-1, -1])  # the other feet's turn
SENSES = [VECTOR, SPIN, VECTOR, JOINTS, JOINTS, JOINTS, COMMAND, CLOCK]
HIDDEN = [NUMBER, (LEGS, [1] * 4), NUMBER, NUMBER]
# The largest errors of the gyro, gravity, and the joints' angles and speeds, in SI units.
NOISE = np.repeat([0.2, 0.05, 0.03, 1.5, 0.0], [3, 3, 12, 12, 17])


def end_to_end(parts):
    order, signs = [], []
    for own_order, own_signs in parts:
        order, signs = order + [len(order) + at for at in own_order], signs + own_signs
    return {"order": order, "signs": signs}


MIRROR = {
    "observation.policy": end_to_end(SENSES),
    "observation.critic": end_to_end(SENSES + HIDDEN),
    "observation.noisy": end_to_end(SENSES[1:]),
    "action": end_to_end([JOINTS]),
}


class NoisyGo1(go1.Go1):
    """The entry `noisy` has what a real robot reads: all but its velocity, with errors."""

    def setup(self):
        super().setup()
        self.errors = np.zeros((self.num_envs, len(NOISE)))

    def act(self, actions):
        super().act(actions)
        self.errors[:] = NOISE * self.rng.uniform(-1, 1, self.errors.shape)

    def observe(self):
        exact = super().observe()
        return {"noisy": exact["policy"][:, 3:] + self.errors, "critic": exact["critic"]}


NoisyGo1.register("NoisyGo1-v0")


def train(env, config=None, **settings):
    with tempfile.TemporaryDirectory() as folder:
        options = {"eval_episodes": 0, "progress": False} | settings
        return tc.train(env, config, out=folder, **options).agent


def tracking(agent):
    info = agent.evaluate(EPISODES).mean_info
    return f"{info['mean:velocity_error']:.3f} m/s, falls {info['fell']:.1%}"


class Scoring(tc.Callback):
    """Prints a score once training has passed `steps`."""

    def __init__(self, label, steps, score):
        self.label, self.steps, self.score = label, steps, score

    def on_iteration(self, training):
        if training.metrics.steps >= self.steps:
            print(self.label, self.score(training.agent), flush=True)
            self.steps = np.inf


def cart_pole():
    space = Dict(positions=Box(-5, 5, (2,)), speeds=Box(-np.inf, np.inf, (2,)))
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda x: {"positions": x[::2], "speeds": x[1::2]}, space
    )


def balance(agent):
    return agent.evaluate(20).mean_return


def cartpole(seed):
    teacher = train(cart_pole, seed=seed, target_return=500, eval_episodes=20)
    blind = partial(
        train, cart_pole, steps=30_000, actor_keys="positions", frame_stack=3, seed=seed
    )
    print(seed, "teacher", balance(teacher), flush=True)
    before_ppo = Scoring(f"{seed} student", 15_000, balance)
    print(seed, "after PPO", balance(blind(teacher=teacher, callback=before_ppo)), flush=True)


def mirror(seed):
    for name, declared in ("plain", ()), ("mirror", MIRROR):
        started = time.process_time()
        agent = train("Go1-v0", CONFIG, steps=MIRROR_STEPS, seed=seed, mirror=declared)
        seconds = time.process_time() - started
        print(seed, name, tracking(agent), f"{seconds:.0f} CPU seconds", flush=True)


def student(seed):
    noisy = partial(train, "NoisyGo1-v0", CONFIG, critic_keys="critic", mirror=MIRROR, seed=seed)
    teacher = noisy(actor_keys="critic", steps=TEACHER_STEPS)
    print(seed, "teacher", tracking(teacher), flush=True)
    blind = partial(noisy, actor_keys="noisy", steps=STUDENT_STEPS, **STUDENT)
    before_ppo = Scoring(f"{seed} student", TAUGHT_STEPS, tracking)
    agent = blind(teacher=teacher, teacher_steps=TAUGHT_STEPS, callback=before_ppo)
    print(seed, "after PPO", tracking(agent), flush=True)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (cartpole, mirror, student)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    for seed in options.seeds:
        parts[options.part](seed)
