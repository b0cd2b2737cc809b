"""One machine and a queue of jobs, each of which costs money until it is done. Which is next?

The optimum is known: run the job with the highest cost for each minute of work (Smith's rule).
The agent is not told that. It trains on 5 to 10 jobs, and is then given 30.
"""

import gymnasium as gym
import numpy as np

import trustclip as tc

LOW, HIGH = np.float32([5, 1]), np.float32([120, 50])  # minutes of work, and euros a minute


class Scheduling(gym.Env):
    observation_space = gym.spaces.Sequence(gym.spaces.Box(LOW, HIGH), stack=True)

    def __init__(self, fewest=5, most=10):
        self.fewest, self.most = fewest, most
        self.action_space = gym.spaces.Discrete(most)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        n_jobs = self.np_random.integers(self.fewest, self.most + 1)
        self.jobs = self.np_random.uniform(LOW, HIGH, (n_jobs, 2)).astype(np.float32)
        return self.jobs, {}

    def step(self, action):
        cost = self.jobs[action, 0] * self.jobs[:, 1].sum()
        self.jobs = np.delete(self.jobs, action, axis=0)
        return self.jobs, -float(cost), not len(self.jobs), False, {}


def smiths_rule(jobs):
    return int(np.argmax(jobs[:, 1] / jobs[:, 0]))


def mean_cost(choose, env, episodes=50):
    total = 0.0
    for seed in range(episodes):
        jobs, _ = env.reset(seed=seed)
        while len(jobs):
            jobs, reward, *_ = env.step(choose(jobs))
            total -= reward
    return total / episodes


def main(steps=20_000):
    agent = tc.train(Scheduling, steps=steps, pointer=True).agent
    ratios = []
    for env in Scheduling(5, 10), Scheduling(30, 30):
        best = mean_cost(smiths_rule, env)
        ours, in_turn = mean_cost(agent.predict, env), mean_cost(lambda jobs: 0, env)
        print(f"up to {env.most} jobs: {ours / best:.3f}x the optimum, not {in_turn / best:.3f}x")
        ratios.append(ours / best)
    return ratios


if __name__ == "__main__":
    main()
