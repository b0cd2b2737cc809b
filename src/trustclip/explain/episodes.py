"""Plays an episode, and gives what each decision rested on."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.drivers import Driver
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.explain.history import History
from trustclip.games.player import player_for
from trustclip.policies.base import Policy
from trustclip.policies.masks import require_env_masks

_STEPS_BACK = 32  # so that an episode takes a time in proportion to its length


def play(policy: Policy, driver: Driver, seed: int) -> Iterator[History]:
    """The first env's history before each greedy step, until its episode ends.

    In a game, the history is that of the first of the agent's seats that is to move.
    """
    envs = EnvBatch(driver, seed, on_bad_step=policy.config.on_bad_step)
    envs.begin()
    require_env_masks(policy, driver)
    player = player_for(policy, envs, None)
    n_seats, length = driver.traits.rows_per_env, _STEPS_BACK if policy.memory_size else 1
    recents = [deque[tuple[Array, Array]](maxlen=length) for _ in range(n_seats)]
    while not any(end.env == 0 for end in envs.drain_games()):
        player.observe()
        moving = np.flatnonzero(envs.deciding[:n_seats]).tolist()
        for seat in moving:
            if envs.seen.starts[seat]:  # as it does after a lost life
                recents[seat].clear()
            recents[seat].append((player.batch.inputs[seat].copy(), player.batch.memory[[seat]]))
        if moving:  # or it is an opponent's turn
            recent = recents[moving[0]]
            inputs, masks = np.array([row for row, _ in recent]), envs.seen.masks[moving[:1]]
            yield History(inputs, recent[0][1], masks, len(recent) + policy.n_frames - 1)
        with driver.playing():
            player.step(envs)
