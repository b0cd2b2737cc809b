"""From observations to actions, step after step. Rollouts, evaluations and users all act here."""

import numpy as np

from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.calls import Task
from trustclip.backends.cpu.copying import copy
from trustclip.backends.cpu.jit import outlined
from trustclip.backends.cpu.moments import scaled
from trustclip.backends.cpu.partner import Partner
from trustclip.backends.tensors import Array
from trustclip.envs.batch import EnvBatch, Observed
from trustclip.policies.base import Policy
from trustclip.policies.distribution import Distribution

DEFAULT_STEP_LIMIT = 10_000
"""Outside training, an episode is cut after this many steps."""
_HELD = ("inputs", "states", "held_actions", "held_log_probs")


class Player(Bundle):
    """What acting needs between steps, for a batch of envs: call `observe`, then `act`."""

    seen: Observed
    # The normaliser, which has no columns if there is none, and the columns that it applies to.
    moments: Array
    normalised: Array
    # Each env's last observations, normalised, the newest last. Before an episode they are 0.
    inputs: Array
    memory: Array
    # A game's state, for the critic, and its normaliser.
    states: Array
    state_moments: Array
    run_networks: Task
    next_memory: Array
    distribution: Distribution
    values: Array
    # Noise is drawn for `horizon` steps at a time.
    horizon: int
    age: int
    draw_noise: Task
    # Each env's last decision, which stands while the env is waiting.
    held_memory: Array
    held_actions: Array
    held_log_probs: Array
    # For `look_ahead`.
    next_inputs: Array
    next_states: Array
    wanted: Array
    run_critic: Task
    next_values: Array

    def __init__(
        self,
        policy: Policy,
        seen: Observed,
        rng: np.random.Generator | None,
        horizon: int = 1,
        partner: Partner | None = None,
    ) -> None:
        """With no `rng`, it takes the likeliest actions. gSDE has a horizon of its own."""
        n_envs, config = len(seen.starts), policy.config
        runner, normalizer = policy.runner(n_envs, partner), policy.observation_normalizer
        self.seen, self.policy, self._rng = seen, policy, rng
        self.moments = normalizer.moments if normalizer else np.zeros((3, 0))
        self.normalised = normalizer.chosen if normalizer else np.zeros(0, bool)
        self.inputs, self.run_networks, self.values = runner.inputs, runner.run, runner.values
        self.memory, self.next_memory = runner.memory, runner.next_memory
        self.next_inputs, self.wanted = runner.next_inputs, runner.wanted
        self.run_critic, self.next_values = runner.run_critic, runner.next_values
        self.states, self.next_states = runner.states, runner.next_states
        state_normalizer = policy.state_normalizer
        self.state_moments = state_normalizer.moments if state_normalizer else np.zeros((3, 0))

        distribution = runner.distribution
        distribution.arrays.masks, n_drawn = seen.masks, n_envs if rng else 0
        if policy.layout.state_dependent:
            period = config.sde_sample_freq if config.sde_sample_freq > 0 else config.n_steps
            horizon = min(period, config.n_steps)
            distribution.arrays.directions = np.zeros(
                (n_drawn, *distribution.arrays.log_std.shape), np.float32
            )
        distribution.arrays.noise = np.zeros((horizon, n_drawn, policy.layout.action_size))
        self.distribution, self.actions = distribution, distribution.arrays.actions
        self.horizon = self.age = horizon
        self.draw_noise = self._draw_noise
        self.held_memory, self.held_actions, self.held_log_probs = (
            np.zeros_like(each[: n_envs if seen.can_wait else 0])
            for each in (self.memory, self.actions, distribution.arrays.log_probs)
        )

    def _draw_noise(self) -> None:
        if self._rng is not None:
            self.policy.layout.draw_noise(self._rng, self.distribution.arrays.noise)
            self._rng.standard_normal(dtype=np.float32, out=self.distribution.arrays.directions)

    def forget_noise(self) -> None:
        self.age = self.horizon

    @compiled
    def observe(self) -> None:
        seen = self.seen
        for env in range(len(self.inputs)):
            if seen.waiting[env]:
                copy(self.memory[env], self.held_memory[env])
                continue
            frames = self.inputs[env]
            if seen.starts[env]:
                for at in range(len(frames)):
                    frames[at] = 0
                for at in range(self.memory.shape[1]):
                    self.memory[env, at] = 0
            _push(self, frames, seen.observations[env])
            if seen.states.shape[1]:
                _read_state(self, self.states[env], seen.states[env])

    @compiled
    def act(self) -> None:
        """Sets the distribution's `actions` and `log_probs`, and `values`.

        An env that is waiting shows its last decision again, with the probability that it had when
        it was made. So a rollout finds all of a transition in the step that completes it.
        """
        if self.age == self.horizon:
            self.draw_noise()
            self.age = 0
        n_envs, distribution = len(self.inputs), self.distribution
        self.run_networks()
        if self.seen.can_wait:
            copy(self.held_memory, self.memory)
        copy(self.memory, self.next_memory)
        distribution.mask(n_envs)
        distribution.choose(n_envs, self.age)
        distribution.score(n_envs)
        self.age += 1
        if self.seen.can_wait:
            actions, log_probs = distribution.arrays.actions, distribution.arrays.log_probs
            for env in range(n_envs):
                if self.seen.waiting[env]:
                    copy(actions[env], self.held_actions[env])
                    log_probs[env] = self.held_log_probs[env]
            copy(self.held_actions, actions)
            copy(self.held_log_probs, log_probs)

    @compiled
    def look_ahead(self, in_all_episodes: bool) -> None:
        """Before `observe`: set `next_values` to the values of what the step led to.

        That is done for each episode that was cut short and, if asked, for those that go on.
        """
        seen, any_wanted = self.seen, False
        for env in range(len(self.inputs)):
            self.wanted[env] = seen.cut[env] or (in_all_episodes != 0 and not seen.starts[env])
            if self.wanted[env]:
                following = seen.final_observations if seen.cut[env] else seen.observations
                copy(self.next_inputs[env], self.inputs[env])
                _push(self, self.next_inputs[env], following[env])
                if seen.states.shape[1]:
                    states = seen.final_states if seen.cut[env] else seen.states
                    _read_state(self, self.next_states[env], states[env])
                any_wanted = True
        if any_wanted:
            self.run_critic()

    def step(self, envs: EnvBatch) -> None:
        """Act, and have the envs take the actions. A rollout does the same, and keeps a record."""
        self.act()
        envs.actions[...] = self.actions
        envs.step()

    def renormalise(self) -> None:
        """Read the newest observations again, after the normaliser has changed."""
        if normalizer := self.policy.observation_normalizer:
            self.inputs[:, -self.policy.encoder.size :] = normalizer(self.seen.observations)

    def save_state(self) -> dict[str, Array]:
        frames = self.inputs[:, : -self.policy.encoder.size]
        held = {name: getattr(self, name).copy() for name in _HELD if self.seen.can_wait}
        return {"frames": frames.copy(), "memory": self.memory.copy(), **held}

    def load_state(self, state: dict[str, Array]) -> None:
        """Follows `observe`."""
        self.inputs[:, : -self.policy.encoder.size] = state["frames"]
        self.memory[...] = state["memory"]
        for name in _HELD if self.seen.can_wait else ():
            getattr(self, name)[...] = state[name]


@outlined
def _push(player: Player, frames: Array, observation: Array) -> None:
    """Drop the oldest of `frames`, and add `observation`."""
    moments, newest = player.moments, frames[len(frames) - len(observation) :]
    copy(frames, frames[len(observation) :])
    copy(newest, observation)
    for column in range(moments.shape[1]):
        if player.normalised[column]:
            newest[column] = scaled(moments, column, observation[column] - moments[1, column])


@outlined
def _read_state(player: Player, target: Array, state: Array) -> None:
    moments = player.state_moments
    copy(target, state)
    for column in range(moments.shape[1]):
        target[column] = scaled(moments, column, state[column] - moments[1, column])
