"""Plays one env at random, and keeps what that shows."""

import time
import zlib
from dataclasses import dataclass, field

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.adapters.pettingzoo.table import Table, part_of
from trustclip.envs.drivers import Driver
from trustclip.envs.sources.source import EnvSource
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.views import Views
from trustclip.games.group_driver import GroupDriver
from trustclip.games.opponents import AGENT, OpponentDriver
from trustclip.games.tables import pointing_seats
from trustclip.loop.envs import EnvOwner
from trustclip.policies.choose import policy_kind, sets_for
from trustclip.policies.limits import refuse_huge_spaces
from trustclip.settings.config import PPOConfig

MOST_STEPS = 4000
_MEAN_HOLD = 16  # noise that changes at every step averages out, and so goes nowhere
_RARE = 30.0  # a prize is this many times the usual range of rewards
_SLOW_STEP = 100e-6  # in seconds, with the driver's own work. Below this, workers save little


@dataclass
class Probe:
    """What one env showed in random play."""

    encoder: ObservationEncoder
    codec: ActionCodec
    time_limit: int
    """0 if the env declares none."""
    can_use_workers: bool
    is_game: bool
    lowest: Array
    highest: Array
    """Of each encoded entry of the observations. NaN stays."""
    has_masks: bool = False
    """Some actions are not allowed: by a mask, or for picking a row that is absent."""
    rewards: list[float] = field(default_factory=list)
    terminated_after: list[int] = field(default_factory=list)
    truncated_after: list[int] = field(default_factory=list)
    """The lengths of the episodes that ended in each way."""
    digests: list[int] = field(default_factory=list)
    """Of the observations and rewards after the reset, and after each step of the driver."""
    seconds: list[float] = field(default_factory=list)
    """For each step of the driver."""

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @property
    def has_reals(self) -> bool:
        return bool(self.codec.is_real.any())

    @property
    def rewards_vary(self) -> bool:
        return len(set(self.rewards)) > 1

    @property
    def found_no_reward(self) -> bool:
        """A steady reward does tell episodes apart, if they terminate."""
        return not self.rewards_vary and not (self.terminated_after and any(self.rewards))

    @property
    def has_rare_prizes(self) -> bool:
        low, high, best = np.nanpercentile(self.rewards or [0], [5, 95, 100])
        return bool(best - high > _RARE * (high - low))

    @property
    def step_seconds(self) -> float:
        """The median, which a busy machine hardly moves."""
        return float(np.median(self.seconds or [0]))

    @property
    def workers_would_pay(self) -> bool:
        return self.can_use_workers and self.step_seconds > _SLOW_STEP


def probe(
    envs: EnvOwner,
    source: EnvSource,
    config: PPOConfig,
    steps: int,
    seconds: float,
    group: str = "",
) -> Probe:
    """About `steps` steps, or as many as fit in `seconds`. The seed is always the same.

    With a `group`, it is about those agents of a game.
    """
    about = game = envs.describe(source)
    agents, own = config.members.get(group), config.of_group(group)
    if agents:
        about = part_of(game, agents, own.agent_index, critic_state=False)
    observation_space, action_space = about.policy_space, about.action_space
    refuse_huge_spaces(observation_space, action_space)
    codec = ActionCodec(action_space, rescale=True)
    views = Views(observation_space, observation_space, None)
    kind = policy_kind(observation_space, own.replace(actor_keys=None, critic_keys=None), None)
    pointer, room = sets_for(kind, views, action_space, own)
    encoder = ObservationEncoder(observation_space, nested_images=not room, room=room)
    codec.point(pointer, encoder.sets)
    codec.mask_columns = about.roster.mask_columns(encoder, codec)
    found = Probe(
        encoder,
        codec,
        about.time_limit,
        can_use_workers=not (source.is_ready or source.in_workers or about.batch_size),
        is_game=bool(about.roster.agents),
        lowest=np.full(encoder.size, np.inf),
        highest=np.full(encoder.size, -np.inf),
    )
    table = None
    if agents and isinstance(game.roster, Seating) and isinstance(about.roster, Seating):
        seats = [*map(game.roster.agents.index, agents)]
        readers = dict.fromkeys(seats, about.roster.formats(encoder, codec)[0]) if room else {}
        table = Table.around(game.roster, 0, pointing_seats(game.roster, config) | readers)
        owners = [AGENT if seat in seats else 0 for seat in range(len(table.agents))]
    with envs.lend(source, 1, encoder, codec, table=table) as driver:
        if table:
            others = OpponentDriver(driver, ["random"], lambda *_: owners)
            driver = GroupDriver(others, encoder, codec, about.roster)  # type: ignore[arg-type]
        driver.start(0)
        _play(driver, found, steps // driver.n_envs, time.monotonic() + seconds)
    return found


def _play(driver: Driver, found: Probe, n_calls: int, deadline: float) -> None:
    player, lengths = _RandomPlayer(driver), np.zeros(driver.n_envs, int)
    found.has_masks = driver.masks is not None or driver.codec.pointer is not None
    _look(driver, found)
    for _ in range(n_calls):
        actions, started = player.act(), time.perf_counter()
        driver.step(actions)
        found.seconds.append(time.perf_counter() - started)
        _look(driver, found)
        found.rewards += driver.rewards[driver.valid].tolist()
        lengths += driver.valid
        found.terminated_after += lengths[driver.terminated].tolist()
        found.truncated_after += lengths[driver.truncated & ~driver.terminated].tolist()
        lengths[driver.terminated | driver.truncated] = 0
        if time.monotonic() > deadline:
            break


def _look(driver: Driver, found: Probe) -> None:
    seen = driver.observations[driver.deciding]
    np.minimum(found.lowest, seen.min(axis=0, initial=np.inf), out=found.lowest)
    np.maximum(found.highest, seen.max(axis=0, initial=-np.inf), out=found.highest)
    found.digests.append(zlib.crc32(seen.tobytes(), zlib.crc32(driver.rewards.tobytes())))


class _RandomPlayer:
    """Makes legal choices, and holds each real number for a while."""

    def __init__(self, driver: Driver) -> None:
        self._driver, codec = driver, driver.codec
        all_legal = np.ones((driver.n_envs, codec.mask_size), bool)
        self._masks = all_legal if driver.masks is None else driver.masks
        self._rng, self._starts = np.random.default_rng(0), codec.mask_starts
        self._stops = [*codec.mask_starts[1:], codec.mask_size][: len(self._starts)]
        self._chosen = np.flatnonzero(~codec.is_real)
        self._held = self._rng.standard_normal((driver.n_envs, codec.action_size), np.float32)

    def act(self) -> Array:
        changes = self._rng.random(self._held.shape) < 1 / _MEAN_HOLD
        self._held[changes] = self._rng.standard_normal(changes.sum())
        actions, lots = self._held.copy(), self._rng.random(self._masks.shape) + 2 * self._masks
        lots += self._driver.codec.present(self._driver.observations)
        for column, start, stop in zip(self._chosen, self._starts, self._stops, strict=True):
            actions[:, column] = lots[:, start:stop].argmax(axis=1)
        return actions
