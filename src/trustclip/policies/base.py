"""What every policy has: networks, and the encoding and normalisation around them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Tuple

from trustclip.backends.cpu.loops.calls import Task, no_task
from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.tensors import Array
from trustclip.envs.roster import Roster
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.sets import Room
from trustclip.envs.spaces.tree import Leaf
from trustclip.envs.spaces.views import Views
from trustclip.envs.stepping.normalize import ObservationNormalizer, RewardMoments, RunningMoments
from trustclip.errors import UsageError
from trustclip.policies.design import Design
from trustclip.policies.distribution import Distribution
from trustclip.policies.layers.base import Batch
from trustclip.policies.layers.convolution import BRIGHTEST, Cnn, brightest_so_far, divisor
from trustclip.policies.layers.network import Architecture, StoredNames
from trustclip.policies.layout import ActionLayout
from trustclip.policies.limits import BYTES_PER_WEIGHT, refuse_if_too_large
from trustclip.policies.symmetry import Symmetry
from trustclip.settings.config import PPOConfig


class PolicySpec(NamedTuple):
    """What a policy is built from, in either engine."""

    encoder: ObservationEncoder
    codec: ActionCodec
    config: PPOConfig
    kind: str
    roster: Roster
    views: Views


class Runner(NamedTuple):
    """A policy's networks, bound to a batch with a row for each env."""

    batch: Batch
    run: Task
    """Fills the distribution's outputs, `values` and the batch's `next_memory`."""
    run_critic: Task
    """Fills at least `values`."""
    distribution: Distribution
    values: Array
    run_actor: Task = no_task
    """Fills only the distribution's outputs. It is for a policy that has a `critic_work`."""


class Policy(ABC):
    """Weights, and no optimiser.

    It has two views of an env. `inputs` are the last `n_frames` observations, end to end.
    `states` are the critic's: the env's `state()`, which it reads beside the inputs, or the
    entries in `critic_keys`, which it reads in their place. Otherwise they have no columns.
    """

    def __init__(self, spec: PolicySpec) -> None:
        encoder, codec, config, self.kind, self.roster, views = spec
        self.encoder, self.codec, self.config = encoder, codec, config
        codec.mask_columns = self.roster.mask_columns(encoder, codec)
        self.state_size = self.roster.state_size
        self.observation_space, self.training_encoder = views.both, encoder
        self.critic_encoder, is_continuous = None, np.ones(self.state_size, bool)
        if views.critic is not None:
            critic = ObservationEncoder(views.critic, is_chosen=True, room=encoder.room)
            self.critic_encoder = critic
            self.training_encoder = encoder.followed_by(critic, views.both)
            self.state_size, is_continuous = config.frame_stack * critic.size, critic.continuous
        self.layout = ActionLayout(codec, config)
        self.design = Design.of(self.kind)
        self.n_frames = config.frame_stack
        self.input_size = self.n_frames * encoder.size
        self.memory_size = 0
        """The numbers that it carries from step to step. They are 0 when an episode starts."""
        self.critic_memory_size = 0
        """How many of those, at their end, only a built-in critic reads."""
        self.cnns: list[Cnn] = []
        self.n_noise_features = 0
        """The width of the layer that gSDE's noise is a function of."""
        self.work = 0
        """The multiply-adds of a row's forward pass, if a team's threads may run it."""
        self.critic_work = 0
        """The critic's part of those, if it has no memory and shares no layer with the actor."""
        self.splits_passes = False
        """Whether nearly all of that is in a CNN, which cuts its own passes into jobs."""
        self.brightest = [0] * sum(encoder.is_image) if self.design.is_cnn else []
        """For each image that a ready CNN reads, the largest value that training has shown it."""
        self.stays_in_eval_mode = False
        """True for a module that would act differently in training mode, as with dropout."""
        self.masked = False
        """Whether the env gave action masks in training."""
        self.symmetry: Symmetry | None = None

        self.observation_normalizer = self.state_normalizer = self.reward_normalizer = None
        epsilon = config.norm_epsilon
        if config.normalizes_observations and not self.design.reads_sets:
            if encoder.dtype == np.uint8:
                raise UsageError(
                    "images are scaled, not normalised: set norm_reward, not normalize"
                )
            refuse_if_too_large(
                1000 * encoder.size, "the normaliser", "the observation space's size"
            )
            self.observation_normalizer = ObservationNormalizer(encoder.continuous, epsilon)
            if self.state_size:
                self.state_normalizer = ObservationNormalizer(is_continuous, epsilon)
        if config.normalizes_rewards:
            kind = RewardMoments if config.center_rewards else RunningMoments
            self.reward_normalizer = kind(1, epsilon)

    def adopt(self, architecture: Architecture) -> None:
        """Take the names and sizes that follow from these networks, before they are allocated."""
        trunk, actor, critic = architecture
        self.cnns = trunk.cnns if trunk else []
        n_weights = sum(layer.size for layer in (*self.cnns, *actor.layers, *critic.layers))
        settings = "net_arch, frame_stack or lstm_hidden_size"
        refuse_if_too_large(BYTES_PER_WEIGHT * n_weights, "the networks", settings)
        self.names = StoredNames(architecture, self.design.is_mlp)
        self.critic_memory_size = critic.memory_size
        self.memory_size += actor.memory_size + critic.memory_size
        if self.layout.reads_features:
            self.n_noise_features = actor.last_stack.sizes[-2]
        if self.config.mirror:
            self.symmetry = Symmetry(self, architecture)

    @abstractmethod
    def runner(self, n_rows: int, team: Team | None = None) -> Runner:
        """With a `team`, a policy may run its networks side by side."""

    @abstractmethod
    def weights(self) -> dict[str, Array]:
        """Every tensor by its name, on the host."""

    @abstractmethod
    def load_weights(self, weights: dict[str, Any]) -> None: ...

    @abstractmethod
    def weight_norm(self) -> float:
        """The Euclidean norm of all that is trained. It is finite if every weight is."""

    @abstractmethod
    def raise_log_std(self, lowest: float) -> None:
        """Leave no log-deviation below this."""

    def set_brightest(self, values: list[int] | None) -> None:
        """None is for weights that were trained with every image divided by 255."""
        self.brightest = [BRIGHTEST] * len(self.brightest) if values is None else list(values)
        if self.brightest:
            for cnn, brightest in zip(self.cnns, self.brightest, strict=True):
                cnn.plan.set_scale(1 / divisor(brightest))

    def look_at_images(self, inputs: Array, gather: Callable[[Any], list[Any]]) -> None:
        """Take note of the images in these encoded observations. Every rank must call this."""
        if self.brightest:
            of_ranks = gather(brightest_so_far(self.encoder, self.brightest, inputs))
            self.set_brightest(np.max(of_ranks, axis=0).tolist())

    # A policy that reads sets overrides the next four: see `torch/sets.py`.

    def with_room(self, room: Room) -> "Policy":
        """The same policy, for sets of these sizes."""
        return self

    def readings(self, inputs: Array, states: Array) -> list[tuple[ObservationNormalizer, Array]]:
        """What these rows hold for each normaliser that the envs' steps do not update."""
        return []

    def take_up_statistics(self) -> None:  # noqa: B027
        """From now on, act by what those normalisers have seen."""

    def neutral(self, inputs: Array) -> Array:
        """These inputs with their information taken out, for an explanation to start from."""
        return np.zeros_like(inputs)

    def set_log_std(self, values: float | Array) -> None:
        """One value for all the real numbers of an action, or a column with one for each."""
        weights = self.weights()
        log_std = np.full_like(weights["log_std"], values)
        self.load_weights(weights | {"log_std": log_std})
        self.keep_symmetry()

    def keep_symmetry(self) -> None:
        """Call this after the weights have changed."""
        if self.symmetry:
            self.load_weights(self.symmetry.averaged(self.weights()))

    @property
    def normalizers(self) -> dict[str, RunningMoments]:
        named = {
            "observations": self.observation_normalizer,
            "states": self.state_normalizer,
            "rewards": self.reward_normalizer,
        }
        return {name: each for name, each in named.items() if each is not None}

    @property
    def remembers(self) -> bool:
        """Whether an action depends on more than the newest observation."""
        return self.memory_size > 0 or self.n_frames > 1

    @property
    def rows_per_env(self) -> int:
        return self.roster.rows_per_env

    def name_of(self, leaf: Leaf) -> str:
        """What users call a part of the observation or the action, as in `observation.speed`."""
        if self.config.agent_index and not leaf.is_action:
            return leaf.name  # the leaves are already under "observation" and "agent"
        stem = "action" if leaf.is_action else "observation"
        return f"{stem}.{leaf.name}" if leaf.path else stem

    def activation_bytes(self) -> int:
        """What a pass keeps for each row, as far as that is known."""
        return 0

    def assess(
        self, inputs: Array, actions: Array, masks: Array, starts: Array, memory: Array
    ) -> Array:
        """The log-probabilities of (steps, rows) of decisions, replayed from `memory`."""
        n_rows, log_probs = len(memory), np.zeros(starts.shape, np.float32)
        runner = self.runner(n_rows)
        batch, distribution, arrays = runner.batch, runner.distribution, runner.distribution.arrays
        arrays.masks, batch.next_memory[...] = np.zeros(masks.shape[1:], bool), memory
        for step in range(len(starts)):
            batch.memory[...] = batch.next_memory * ~starts[step, :, None]
            batch.inputs[...], arrays.actions[...] = inputs[step], actions[step]
            arrays.masks[...] = masks[step]
            runner.run()
            distribution.mask(n_rows)
            distribution.score(n_rows)
            log_probs[step] = arrays.log_probs
        return log_probs

    def as_seen(self, observation: Any, action_mask: Any, agent: Any) -> tuple[Any, Any]:
        """An observation as the env gives it, as one of `encoder.space` and its mask."""
        if isinstance(observation, tuple) and not isinstance(self.encoder.space, Tuple):
            refuse_whole_result(observation)
        return self.roster.as_seen(observation, action_mask, agent)

    def refuse_values_without_state(self) -> None:
        if self.critic_encoder:
            raise UsageError(
                "this agent's critic reads its own entries (critic_keys), so its value is neither "
                "explained nor exported: predict_batch gives it"
            )
        if self.state_size:
            raise UsageError(
                "this agent's critic reads the env's state() (critic_state), so an observation "
                "alone has no value"
            )

    def encoded(self, observation: Any, encoder: ObservationEncoder | None = None) -> Array:
        """One observation as a checked, flat batch of one. By default it is the actor's view."""
        try:
            batch = (encoder or self.encoder).encode(observation).reshape(1, -1)
        except UsageError as error:
            refuse_whole_result(observation)
            shape = getattr(observation, "shape", ())
            if shape and shape[1:] == self.encoder.space.shape:
                raise UsageError(
                    f"{error}: for a batch of observations, use predict_batch or player(n_envs=...)"
                ) from None
            raise
        if not np.isfinite(batch).all():
            raise UsageError("the observation holds NaN or infinity")
        return batch

    def masks(self, action_mask: Any, encoded: Array) -> Array:
        """The mask of an encoded observation, as a checked batch of one, or with no columns."""
        if action_mask is None and not self.codec.mask_columns:
            return np.zeros((1, 0), bool)
        if action_mask is None:
            action_mask = encoded.reshape(-1)[self.codec.mask_columns]
        masks = self.codec.flat_mask(action_mask)[None]
        self.codec.allow_for_empty_sets(encoded.reshape(1, -1), masks)
        if len(self.codec.rows_without_action(masks)):
            raise UsageError("the action mask leaves no legal action")
        return masks


def refuse_whole_result(given: Any) -> None:
    """For what is not an observation: say so if it is all that `reset` or `step` returned."""
    if isinstance(given, tuple) and len(given) in (2, 5) and isinstance(given[-1], dict):
        method = "reset" if len(given) == 2 else "step"
        raise UsageError(
            f"this is all that env.{method}() returns, which also holds info: pass only its "
            "first item, as in `observation, info = env.reset()`"
        ) from None
