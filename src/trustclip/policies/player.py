"""From observations to actions, step after step. Rollouts, evaluations and users all act here."""

import numpy as np

from trustclip.backends.cpu.jit import inlined, outlined
from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.cpu.loops.copying import copy
from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.cpu.moments import N_ROWS, normalise
from trustclip.backends.tensors import Array
from trustclip.envs.stepping.batch import Observed
from trustclip.envs.stepping.normalize import ObservationNormalizer
from trustclip.policies.base import Policy
from trustclip.policies.distribution import Distribution
from trustclip.policies.layers.base import Batch


class View(Bundle):
    """How a network sees each env: its last readings, normalised, the newest last."""

    readings: Array
    final_readings: Array
    first: int  # its columns of those
    stop: int
    # The normaliser, which has no columns if there is none, and the columns that it applies to.
    moments: Array
    normalised: Array

    def __init__(
        self,
        readings: Array,
        final_readings: Array,
        columns: tuple[int, int],
        normalizer: ObservationNormalizer | None,
    ) -> None:
        self.first, self.stop = columns
        self.readings, self.final_readings = readings, final_readings
        self.normalizer = normalizer
        self.moments = normalizer.table if normalizer else np.zeros((N_ROWS, 0))
        self.normalised = normalizer.chosen if normalizer else np.zeros(0, bool)


class Player(Bundle):
    """What acting needs between steps, for a batch of envs: call `observe`, then `act`."""

    seen: Observed
    input_view: View
    state_view: View
    batch: Batch  # each env's views and memory. Before an episode they are 0
    run_networks: Task
    distribution: Distribution
    values: Array
    # Noise is drawn for `horizon` steps at a time.
    horizon: int
    age: int
    draw_noise: Task
    # `look_ahead` runs the critic on a second batch, with a row for each of `envs_ahead`.
    ahead: Batch
    envs_ahead: Array
    run_critic: Task
    values_ahead: Array
    next_values: Array

    def __init__(
        self,
        policy: Policy,
        seen: Observed,
        rng: np.random.Generator | None,
        horizon: int = 1,
        team: Team | None = None,
        needs_values: bool = True,
    ) -> None:
        """With no `rng`, it takes the likeliest actions. A kind may set its own horizon."""
        n_envs = len(seen.starts)
        self.seen, self.policy, self._rng = seen, policy, rng
        inputs, states = (0, policy.encoder.size), (seen.first_state, seen.states.shape[1])
        normalizer = policy.observation_normalizer
        self.input_view = View(seen.observations, seen.final_observations, inputs, normalizer)
        self.state_view = View(seen.states, seen.final_states, states, policy.state_normalizer)
        runner = policy.runner(n_envs, team)
        self.batch, self.values = runner.batch, runner.values
        self.run_networks = runner.run if needs_values else runner.run_actor
        ahead = policy.runner(n_envs, team)
        self.ahead, self.run_critic, self.values_ahead = ahead.batch, ahead.run_critic, ahead.values
        self.envs_ahead = np.zeros(n_envs, np.int64)
        self.next_values = np.zeros(n_envs, np.float32)

        distribution = runner.distribution
        distribution.arrays.masks = seen.masks
        horizon = policy.layout.noise_period(policy.config) or horizon
        distribution.allocate_noise(horizon, n_envs if rng else 0)
        self.distribution, self.actions = distribution, distribution.arrays.actions
        self.horizon = self.age = horizon
        self.draw_noise = self._draw_noise

    def _draw_noise(self) -> None:
        if self._rng is not None:
            self.policy.layout.draw_noise(self._rng, self.distribution.arrays.noise)
            self._rng.standard_normal(dtype=np.float32, out=self.distribution.arrays.directions)

    def forget_noise(self) -> None:
        self.age = self.horizon

    @compiled
    def observe(self) -> None:
        for env in range(len(self.values)):
            observe_env(self, env)

    @compiled
    def act(self) -> None:
        """Sets the distribution's `actions` and `log_probs`, and `values` if they are needed."""
        decide(self)

    @compiled
    def look_ahead(self, in_all_episodes: bool) -> None:
        """Before `observe`: set `next_values` to the values of what the step led to.

        That is done for each episode that was cut short and, if asked, for those that go on.
        """
        seen, batch, ahead, n_rows = self.seen, self.batch, self.ahead, 0
        for env in range(len(batch.inputs)):
            if seen.cut[env] or (in_all_episodes != 0 and not seen.starts[env]):
                copy(ahead.memory[n_rows], batch.memory[env])
                copy(ahead.inputs[n_rows], batch.inputs[env])
                _push(self.input_view, ahead.inputs[n_rows], env, seen.cut[env])
                if seen.states.shape[1]:
                    copy(ahead.states[n_rows], batch.states[env])
                    _push(self.state_view, ahead.states[n_rows], env, seen.cut[env])
                self.envs_ahead[n_rows] = env
                n_rows += 1
        if n_rows:
            ahead.n_rows = ahead.n_sequences = n_rows
            self.run_critic()
            for row in range(n_rows):
                self.next_values[self.envs_ahead[row]] = self.values_ahead[row]

    def renormalise(self) -> None:
        """Read the newest observations again, after the normalisers have changed."""
        views = (self.input_view, self.batch.inputs), (self.state_view, self.batch.states)
        for view, frames in views:
            if view.normalizer:
                newest = view.normalizer(view.readings[:, view.first : view.stop])
                frames[:, view.first - view.stop :] = newest

    def _lasting_arrays(self) -> dict[str, Array]:
        """The arrays that `observe` cannot fill again from the envs."""
        batch = self.batch
        arrays = {"frames": batch.inputs[:, : -self.policy.encoder.size], "memory": batch.memory}
        if critic := self.policy.critic_encoder:
            arrays["state_frames"] = batch.states[:, : -critic.size]
        return arrays

    def save_state(self) -> dict[str, Array]:
        return {name: array.copy() for name, array in self._lasting_arrays().items()}

    def load_state(self, state: dict[str, Array]) -> None:
        """Call this after `observe`."""
        for name, array in self._lasting_arrays().items():
            array[...] = state[name]


# A compiled method cannot call `super()`. So a subclass calls these two.


@inlined
def observe_env(player: Player, env: int) -> None:
    seen, batch = player.seen, player.batch
    if seen.starts[env]:
        _clear(batch.inputs[env])
        _clear(batch.states[env])
        _clear(batch.memory[env])
    _push(player.input_view, batch.inputs[env], env, False)
    if seen.states.shape[1]:
        _push(player.state_view, batch.states[env], env, False)


@inlined
def decide(player: Player) -> None:
    if player.age == player.horizon:
        player.draw_noise()
        player.age = 0
    n_envs, distribution = len(player.values), player.distribution
    player.run_networks()
    copy(player.batch.memory, player.batch.next_memory)
    distribution.mask(n_envs)
    distribution.choose(n_envs, player.age)
    distribution.score(n_envs)
    player.age += 1


@inlined
def _clear(values: Array) -> None:
    for at in range(len(values)):
        values[at] = 0


@outlined
def _push(view: View, frames: Array, env: int, is_final: bool) -> None:
    """Drop the oldest of `frames`, and add the env's newest reading, or its episode's final one."""
    whole = view.final_readings[env] if is_final else view.readings[env]
    reading = whole[view.first : view.stop]
    newest = frames[len(frames) - len(reading) :]
    copy(frames, frames[len(reading) :])
    copy(newest, reading)
    normalise(view.moments, view.normalised, reading, newest)
