"""Who else plays in training: fixed players, and snapshots of the policies that learn."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.tensors import Array
from trustclip.envs.adapters.base import Description
from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.adapters.pettingzoo.table import Table
from trustclip.envs.drivers import Driver
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.errors import UsageError
from trustclip.games.collector import GameCollector
from trustclip.games.group_driver import GroupDriver
from trustclip.games.opponents import AGENT, OpponentDriver
from trustclip.games.roles import Performer, Roles, by_agent
from trustclip.games.stakes import Stakes
from trustclip.games.tables import for_seat, table_for
from trustclip.policies.base import Policy
from trustclip.policies.choose import blank_twin
from trustclip.ppo.collector import Collector
from trustclip.ppo.ranks import Ranks
from trustclip.settings.traits import Trait

_GAMES_REMEMBERED = 50  # in a mean return against a snapshot
_HARDEST_OVER_EASIEST = 5


class SelfPlay:
    """The latest `n_snapshots` of each policy. A new one overwrites the oldest, even during a game.

    In a game against snapshots, the learner is one group or, if only one learns, one of its seats.
    """

    def __init__(self, roles: Roles) -> None:
        self._roles, self._config = roles, roles.config
        self._policies = [*roles.policies.values()]
        self.snapshots: list[Policy] = []
        """In sets, each of which has one of every policy."""
        self._fixed: dict[int, Performer] = {}
        """By seat, at the latest table."""
        self._checksums: dict[tuple[str, str], int] = {}
        """Of the weights that have been read for fixed agents, by the agent and the path."""
        self._opponents: list[Performer] = []
        """The fixed players, and then the snapshots."""
        self._n_taken, self._steps = 0, 0
        self.stakes = Stakes()
        self._results: dict[tuple[int, int], tuple[int, float]] = {}
        """The number of games and the mean return, by the learner's first seat and the set."""

    def table(self, game: Description) -> Table | None:
        """The table to train at, unless one policy has every seat."""
        if not (self._roles.needs_table and (agents := game.roster.agents)):
            return None
        fixed = {x: for_seat(who, game, agents[x]) for x, who in self._roles.fixed(agents).items()}
        self._refuse_changed_files(fixed, agents)
        self._fixed = fixed
        players = [
            (x, fixed.get(x) or self._roles.policy_of(name)) for x, name in enumerate(agents)
        ]
        state_size = max(each.state_size for each in self._policies)
        return table_for(game.roster, self._config, players, state_size)

    def _refuse_changed_files(self, fixed: dict[int, Performer], agents: Sequence[str]) -> None:
        """A checkpoint has only the path of a fixed agent, which may have trained on since."""
        given = by_agent(self._config.fixed, self._roles.groups(agents), agents)
        for seat, who in fixed.items():
            if isinstance(who, Policy) and isinstance(path := given[agents[seat]], str):
                checksum = sum(zlib.crc32(each.tobytes()) for each in who.weights().values())
                if self._checksums.setdefault((agents[seat], path), checksum) != checksum:
                    raise UsageError(
                        f"{path}, which plays {agents[seat]!r}, has changed since training met it: "
                        "give fixed another path, such as that of a copy, or start a new run from "
                        "this one, with train --from (in Python, start_from=)"
                    )

    def join(self, driver: Driver, ranks: Ranks) -> list[Driver]:
        """The driver that each policy trains on."""
        config, agents = self._config, driver.roster.agents
        if not agents:
            config.refuse(config.names_with(Trait.NEEDS_GAME), "a PettingZoo env")
        elif ranks.size > 1:
            raise UsageError("a PettingZoo env trains on one rank: use n_workers for more cores")
        elif config.on_bad_step == "skip":
            raise UsageError(
                "on_bad_step='skip' is not for PettingZoo envs, whose agents share steps"
            )
        self._agents, self._groups = agents, self._roles.groups(agents)
        self._learning = [seat for seat in range(len(agents)) if seat not in self._fixed]
        if config.snapshot_share or self._fixed:
            driver = self._with_opponents(driver, self._fixed)
        if not self._roles.needs_table:
            self._roles.first.roster = driver.roster
            return [driver]

        views: list[GroupDriver] = []
        for policy in self._policies:
            seating = policy.roster
            assert isinstance(seating, Seating)
            if not config.groups:
                policy.roster = seating = replace(seating, agents=agents)
            views.append(GroupDriver(driver, policy.encoder, policy.codec, seating, *views[:1]))
        return [*views]

    def _with_opponents(self, driver: Driver, fixed: dict[int, Performer]) -> Driver:
        config, n_policies = self._config, len(self._policies)
        if config.snapshot_share and not self.snapshots:
            self._take_snapshot(self._steps)
        self._opponents = [*fixed.values(), *self.snapshots]
        usual = np.full(len(self._agents), AGENT)
        usual[[*fixed]] = range(len(fixed))
        seats = np.array(self._learning)
        groups = np.array(
            [self._policies.index(self._roles.policy_of(self._agents[x])) for x in seats]
        )
        learners = (
            [seats[groups == x] for x in range(n_policies)] if n_policies > 1 else seats[:, None]
        )
        is_picky = n_policies > 1 if config.hard_snapshots is None else config.hard_snapshots

        def draw(env: int, rng: np.random.Generator) -> Sequence[int]:
            owners = usual.copy()
            if config.snapshot_share and rng.random() < config.snapshot_share:
                n_sets = len(self.snapshots) // n_policies
                learner, place = rng.integers([len(learners), n_sets]).tolist()
                if is_picky:
                    place = rng.choice(n_sets, p=self._chances(learners[learner][0], n_sets))
                owners[seats] = len(fixed) + place * n_policies + groups
                owners[learners[learner]] = AGENT
            return owners.tolist()  # type: ignore[no-any-return]

        def note(owners: Array, score: float) -> None:
            if (place := (int(owners.max()) - len(fixed)) // n_policies) >= 0:
                key = int((owners == AGENT).argmax()), place
                n_games, mean = self._results.get(key, (0, 0.0))
                n_games = min(n_games + 1, _GAMES_REMEMBERED)
                self._results[key] = n_games, mean + (score - mean) / n_games

        return OpponentDriver(driver, self._opponents, draw, False, note if is_picky else None)

    def _chances(self, seat: int, n_sets: int) -> Array:
        """The lower the learner's return against a set, the likelier. A new one counts as hard."""
        means = np.array([self._results.get((seat, x), (0, np.nan))[1] for x in range(n_sets)])
        hardness = np.ones(n_sets)
        if len(known := means[~np.isnan(means)]) and np.ptp(known):
            hardness = np.nan_to_num((known.max() - means) / np.ptp(known), nan=1.0)
        weights: Array = 1 + (_HARDEST_OVER_EASIEST - 1) * hardness
        return weights / weights.sum()  # type: ignore[no-any-return]

    def collector(
        self, envs: Sequence[EnvBatch], rng: np.random.Generator, team: Team
    ) -> Collector:
        """The collector for the envs of the drivers that `join` gave."""
        if not self._agents:
            return Collector(self._roles.first, envs[0], rng, team)
        first, *others = (
            GameCollector(policy, own, rng, team)
            for policy, own in zip(self._policies, envs, strict=True)
        )
        first.followers = others
        return first

    def learn_from(self, driver: Driver) -> None:
        """Take note of the games that have ended."""
        if not (games := driver.drain_games() if self._agents else ()):
            return
        returns = np.zeros((len(games), len(self._agents)))
        for row, game in zip(returns, games, strict=True):
            for seat, result in game.results.items():
                row[seat] = result.score
        agents = [self._agents[seat] for seat in self._learning]
        if self.stakes.is_of_other_env:
            self.stakes = Stakes()
        self.stakes.add(returns[:, self._learning], agents, self._groups)

    def snapshot_if_due(self, steps: int) -> None:
        """Take a snapshot if one has come due. After an interruption, a second call finishes it."""
        every = self._config.snapshot_every
        if self._config.snapshot_share and steps // every > self._steps // every:
            self._take_snapshot(steps)

    def _take_snapshot(self, steps: int) -> None:
        n_policies = len(self._policies)
        place = min(self._n_taken % self._config.n_snapshots, len(self.snapshots) // n_policies)
        for at, policy in enumerate(self._policies, place * n_policies):
            self._put(at, _state_of(policy))
        self._results = {key: each for key, each in self._results.items() if key[1] != place}
        self._n_taken, self._steps = self._n_taken + 1, steps

    def _put(self, at: int, state: dict[str, Any]) -> None:
        if at == len(self.snapshots):
            self.snapshots.append(blank_twin(self._policies[at % len(self._policies)]))
            self._opponents.append(self.snapshots[at])
        snapshot = self.snapshots[at]
        snapshot.load_weights(state["policy"])
        snapshot.set_brightest(state.get("brightest"))
        if snapshot.observation_normalizer:
            snapshot.observation_normalizer.load(state["moments"], state.get("trial"))

    def save_state(self) -> dict[str, Any]:
        kept = [*map(_state_of, self.snapshots)]
        results = [[*key, *each] for key, each in self._results.items()]
        return {
            "snapshots": {"taken": self._n_taken, "kept": kept, "results": results},
            "stakes": self.stakes.save_state(),
            "fixed_checksums": [[*key, each] for key, each in self._checksums.items()],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._steps = state["progress"]["steps"]
        self._checksums = {(agent, path): x for agent, path, x in state.get("fixed_checksums", ())}
        if stakes := state.get("stakes"):
            self.stakes = Stakes.from_state(stakes)
        if saved := state.get("snapshots"):
            self._n_taken = int(saved["taken"])
            self._results = {(a, b): (n, mean) for a, b, n, mean in saved.get("results", ())}
            n_kept = self._config.n_snapshots * len(self._policies)
            for at, each in enumerate(saved["kept"][:n_kept]):
                self._put(at, each)


def _state_of(policy: Policy) -> dict[str, Any]:
    normalizer = policy.observation_normalizer
    return {
        "policy": policy.weights(),
        "moments": normalizer.moments if normalizer else None,
        "trial": normalizer.trial if normalizer else None,
        "brightest": policy.brightest,
    }
