"""A policy for each role: three slow predators and a fast prey, in mpe2's simple_tag.

python examples/tag.py [STEPS]

The prey first learns against scripted predators. Then both sides learn at once, and everyone
meets in a tournament. Each touch pays every predator 10, and costs the prey 10.
"""

import sys

import numpy as np

import trustclip as tc

TAG = "mpe2:mpe/simple_tag-v4"
GROUPS = {"predators": ["adversary_0", "adversary_1", "adversary_2"], "prey": ["agent_0"]}
MOVES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])


def chase(observation, agent):
    """Head for where the prey will be."""
    offset, closing = observation[12:14], observation[14:16] - observation[:2]
    return int((MOVES @ (offset + 0.3 * closing)).argmax())


def flee(observation, agent):
    """Run from near predators, and keep inside the arena."""
    others = observation[8:14].reshape(3, 2)
    away = -(others / (np.linalg.norm(others, axis=1, keepdims=True) ** 3 + 1e-6)).sum(0)
    inward = -8 * (observation[2:4] + 0.3 * observation[:2]) ** 5
    return int((MOVES @ (away + inward)).argmax())


def main(steps=200_000, episodes=100):
    prey = tc.train(TAG, steps=steps, groups=GROUPS, fixed={"predators": chase})
    both = tc.train(TAG, steps=3 * steps, groups=GROUPS)
    scripts = {"scripts": {"predators": chase, "prey": flee}}
    result = tc.compare([prey, both], episodes, baselines=scripts)
    print(result)
    return result


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
