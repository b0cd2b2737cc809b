"""What an adapter must say about the envs of one interface."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trustclip.envs.checks import base_of
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.roster import ONE_AGENT, Roster
from trustclip.envs.saving import layers_of
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.tree import Space, same_layout
from trustclip.envs.spaces.views import usual_views
from trustclip.errors import UsageError
from trustclip.settings.stored import to_plain

NORMALISER_MARK = "update_running_mean"
"""Gymnasium's NormalizeObservation and NormalizeReward have this, and so do their vector forms."""
_NOT_IDENTIFYING = {"env", "render_mode", "num_envs", "vectorization_mode"}
_LONGEST_VALUE = 200


class Logs(NamedTuple):
    """The files that an env starts to write when it is made."""

    held: Sequence[str] = ()
    """It keeps these open."""
    reopened: Sequence[str] = ()
    """It keeps only their paths."""


class Description(NamedTuple):
    """What an adapter says of its env, as plain data that a worker can send."""

    name: str
    observation_space: Space
    action_space: Space
    batch_size: int | None
    """None for a single env."""
    is_compiled: bool
    roster: Roster
    identity: dict[str, str]
    normalises_itself: bool
    render_modes: list[str]
    time_limit: int
    views: dict[str, tuple[str, ...]]
    envs_may_differ: bool
    can_reset: bool
    can_blow_up: bool
    logs: Logs
    fixed_size: int | None = None
    """The number of envs, if the way in which the env was given leaves no choice."""

    @property
    def policy_space(self) -> Space:
        """What a policy is shown of the env."""
        return self.roster.policy_space(self.observation_space)

    def refuse_other_spaces(self, encoder: ObservationEncoder, codec: ActionCodec) -> None:
        for role, found, wanted in (
            ("observation", encoder.part_of(self.policy_space), encoder.space),
            ("action", self.action_space, codec.space),
        ):
            if not same_layout(found, wanted, role):
                raise UsageError(f"the env's {role} space is {found}, but the agent's is {wanted}")


class Adapter(ABC):
    """Describes one env, and so every env that is made in the same way."""

    is_batch = False
    """One object steps `env.num_envs` envs. If not, we step several objects, here or in workers."""
    is_compiled = False
    can_reset = True
    """If not, the env starts its episodes itself, and we can only join them."""
    can_blow_up = False
    """Its driver ends an episode at a bad step, so such steps are skipped by default."""
    has_single_form = False
    """A batch whose id also gives a single Gymnasium env, which can be wrapped."""
    has_alike_envs = False
    """The envs of a batch differ only in their seeds, so a few can stand for them all."""
    registries: tuple[str, ...] = ()
    """The dicts that hold this interface's ids, each as module:name."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.logs = Logs()

    @staticmethod
    @abstractmethod
    def accepts(thing: Any) -> bool:
        """Whether `thing` is an env of this interface. This must not import its library."""

    @staticmethod
    def make(env_id: str, n_envs: int, kwargs: Mapping[str, Any]) -> Any:
        """A new env, or None if the id is not this interface's. Only a batch reads `n_envs`."""
        return None

    @abstractmethod
    def spaces(self) -> tuple[Space, Space]:
        """The observation and action spaces of one env, or of one agent."""

    @abstractmethod
    def driver(self, envs: Sequence[Any], config: DriverConfig) -> Driver:
        """The driver of `envs`: this env and, unless it is a batch, others like it."""

    def layers(self) -> list[Any]:
        """The env's wrappers from the outside in, and then the env itself."""
        return layers_of(self.env)

    def normalises_itself(self) -> bool:
        """Whether a wrapper keeps running statistics of the observations or the rewards."""
        return any(hasattr(type(layer), NORMALISER_MARK) for layer in self.layers())

    def identity(self) -> dict[str, str]:
        return identity_of(self.env)

    def roster(self, agent_index: bool, critic_state: bool) -> Roster:
        return ONE_AGENT

    def render_modes(self) -> list[str]:
        return list(getattr(self.env, "metadata", {}).get("render_modes", []))

    def time_limit(self) -> int:
        """The most steps that the env lets an episode take, or 0 if it does not say."""
        return 0

    def views(self, observation_space: Space) -> dict[str, tuple[str, ...]]:
        """`actor_keys` and `critic_keys`, if the entries' names call for them."""
        return usual_views(observation_space)

    def close(self) -> None:
        self.env.close()

    def describe(self, agent_index: bool, critic_state: bool) -> Description:
        (observation_space, action_space), identity = self.spaces(), self.identity()
        return Description(
            name=identity["its id"] or identity["its class"],
            observation_space=observation_space,
            action_space=action_space,
            batch_size=self.env.num_envs if self.is_batch else None,
            is_compiled=self.is_compiled,
            roster=self.roster(agent_index, critic_state),
            identity=identity,
            normalises_itself=self.normalises_itself(),
            render_modes=self.render_modes(),
            time_limit=self.time_limit(),
            views=self.views(observation_space),
            envs_may_differ=self.is_batch and not self.has_alike_envs,
            can_reset=self.can_reset,
            can_blow_up=self.can_blow_up,
            logs=self.logs,
        )


def identity_of(env: Any) -> dict[str, str]:
    """The env's id and class, and the arguments that its layers keep. Ask before any step.

    They tell it from another env of the same spaces, whose saved state it must not get.
    """
    base = base_of(env)
    spec = getattr(base, "spec", None)
    spec = spec if hasattr(spec, "kwargs") else None  # EnvPool's is not Gymnasium's
    arguments = dict(spec.kwargs) if spec else {}
    for layer in reversed(layers_of(env)):
        kept = vars(layer)
        for name in inspect.signature(type(layer).__init__).parameters:
            if name in kept or f"_{name}" in kept:
                arguments[name] = kept.get(name, kept.get(f"_{name}"))
    return {"its id": spec.id if spec else "", "its class": type(base).__name__} | {
        name: str(to_plain(value))[:_LONGEST_VALUE]
        for name, value in arguments.items()
        if name not in _NOT_IDENTIFYING
    }
