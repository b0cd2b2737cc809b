"""Scores any library's policy on fixed episodes, and finds when it first reaches a target.

A policy is given as a `player`: `player(n)` makes a function from n observations to n actions.
If the env gives action masks, as Taxi does, they are that function's second argument.
"""

import math
import statistics
import tempfile
import time

FIRST_SEED = 10_000
FIRST_SHARE = 0.01  # of the budget, at the first evaluation
SPACING = 1.12
FIRST_EPISODES = 4
STANDARD_ERRORS = 3
LONGEST_EPISODE = 10_000  # MinAtar has no time limit


class Episodes:
    """The same episodes of an env, for every policy."""

    def __init__(self, make_env, count):
        self.make_env = make_env
        self.count = count
        self.envs = []

    def play(self, player, start, stop):
        """The returns of the episodes from `start` to `stop`, which are played side by side."""
        count = stop - start
        self.envs += [self.make_env() for _ in range(count - len(self.envs))]
        resets = [self.envs[i].reset(seed=FIRST_SEED + start + i) for i in range(count)]
        observations, infos = map(list, zip(*resets, strict=True))
        act = player(count)
        returns = [0.0] * count
        playing = set(range(count))
        for _ in range(LONGEST_EPISODE):
            if not playing:
                break
            masks = [info["action_mask"] for info in infos if "action_mask" in info]
            actions = act(observations, masks) if masks else act(observations)
            for i in sorted(playing):
                outcome = self.envs[i].step(actions[i])
                observations[i], reward, terminated, truncated, infos[i] = outcome
                returns[i] += float(reward)
                if terminated or truncated:
                    playing.remove(i)
        return returns

    def score(self, player, target=-math.inf):
        """The mean return. Play stops early only once that is clearly below `target`."""
        returns = self.play(player, 0, FIRST_EPISODES)
        while len(returns) < self.count:
            error = statistics.stdev(returns) / math.sqrt(len(returns))
            if statistics.mean(returns) + STANDARD_ERRORS * error < target:
                break
            returns += self.play(player, len(returns), min(2 * len(returns), self.count))
        return statistics.mean(returns)


class Watch:
    """Evaluates after the first update at or past each step of a geometric grid."""

    def __init__(self, episodes, target, budget):
        self.episodes = episodes
        self.target = target
        self.due = FIRST_SHARE * budget
        self.reached = None
        """The steps at which the score first reached the target."""
        self.curve = []
        """The steps and the score of each evaluation."""
        self.cpu_seconds = 0.0
        """What the evaluations took."""

    def after_update(self, steps, player):
        """Says whether the target has been reached by now."""
        if self.reached is None and steps >= self.due:
            self.evaluate(steps, player, self.target)
            while self.due <= steps:
                self.due *= SPACING
        return self.reached is not None

    def evaluate(self, steps, player, give_up_below=-math.inf):
        started = time.process_time()
        score = self.episodes.score(player, give_up_below)
        self.cpu_seconds += time.process_time() - started
        self.curve.append((steps, round(score, 3)))
        if self.reached is None and score >= self.target:
            self.reached = steps
        return score


def player_of(agent):
    """The greedy player of a trustclip agent."""
    return lambda count: agent.player(n_envs=count)


def train_trustclip(env, after_update, **settings):
    """Trains with `auto` until `after_update(steps, player)` is true. Gives the last of those."""
    import trustclip as tc  # here, so that a peer's process does not load it

    class Follow(tc.Callback):
        def on_iteration(self, training):
            if after_update(training.agent.steps, player_of(training.agent)):
                training.stop()

    settings = {"preset": "auto", "eval_episodes": 0, "progress": False} | settings
    with tempfile.TemporaryDirectory() as out:
        agent = tc.train(env, out=out, callback=Follow(), **settings).agent
    return agent.steps, player_of(agent)
