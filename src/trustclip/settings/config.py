"""An agent's settings. Names, defaults and meanings are Stable-Baselines3's."""

import difflib
import functools
import math
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from trustclip.errors import UsageError
from trustclip.settings.kinds import (
    AS_LIST,
    NUMBER,
    Activation,
    BatchSize,
    ClipRange,
    ColumnName,
    Count,
    FixedPlayers,
    GroupTable,
    Keys,
    Positive,
    Real,
    Schedule,
    Share,
    ShareOrAuto,
    Wrapper,
)
from trustclip.settings.mirror import Mirrors
from trustclip.settings.presets import named_preset
from trustclip.settings.rsl_rl import read_rsl_rl
from trustclip.settings.stored import first_gap, from_plain, to_plain
from trustclip.settings.traits import Trait

DEFAULT_WIDTHS = (64, 64)
MOST_ENVS, MOST_EPISODES, MOST_SEED = 2**20, 10**7, 2**256
_POLICY_ALIASES = {
    "MlpPolicy": "mlp",
    "CnnPolicy": "cnn",
    "MultiInputPolicy": "auto",
    "MlpLstmPolicy": "mlp_lstm",
    "CnnLstmPolicy": "cnn_lstm",
    "MultiInputLstmPolicy": "lstm",
}


def setting(default: Any, description: str, traits: Trait = Trait.NONE) -> Any:
    return Field(default, description=description, json_schema_extra={"traits": traits.value})


def _listed(value: Any) -> Any:
    """A setting that is itself a tuple needs no mark: validation makes it one again."""
    return list(value) if isinstance(value, tuple) else value


def as_trained(stored: dict[str, Any]) -> dict[str, Any]:
    """An agent's stored settings, spelt so that they build that agent again."""
    values = {"rescale_actions": False} | stored  # formats 1 and 2 had no such setting
    if values.get("net_arch") == list(DEFAULT_WIDTHS):  # files hold it even if nobody named it
        del values["net_arch"]
    return values


class PPOConfig(BaseModel):
    """An agent's settings, given as keywords: `PPOConfig(n_envs=8, gamma=0.98)`.

    It is validated and frozen: `replace` gives a changed copy. `docs/training.md` lists the
    fields, and so does `trustclip train --help`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    n_envs: Annotated[int, Field(ge=1, le=MOST_ENVS), NUMBER] = setting(
        1, "envs stepped together", Trait.WHOLE_GAME
    )
    n_steps: Count = setting(2048, "steps of each env in a rollout", Trait.WHOLE_GAME)
    batch_size: BatchSize = setting(
        64, "rows in a minibatch, or a share of the rollout such as 1/4"
    )
    n_epochs: Count = setting(10, "passes over each rollout")
    gamma: ShareOrAuto = setting(0.99, "discount; auto follows the episodes", Trait.STEERABLE)
    gae_lambda: ShareOrAuto = setting(
        0.95, "decay of the advantage trace; auto rises when learning stalls", Trait.STEERABLE
    )
    learning_rate: Schedule = setting(
        3e-4, "Adam's step size; lin_X falls linearly from X", Trait.STEERABLE | Trait.SCHEDULED
    )
    clip_range: ClipRange = setting(
        0.2, "PPO's epsilon, or lin_X", Trait.STEERABLE | Trait.SCHEDULED
    )
    clip_range_high: Annotated[Real, Field(gt=0)] | None = setting(
        None, "epsilon of the ratio's upper bound, if it is not clip_range", Trait.STEERABLE
    )
    dual_clip: Annotated[Real, Field(gt=1)] | None = setting(
        None, "bound on the ratio where the advantage is negative", Trait.STEERABLE
    )
    clip_range_vf: Positive | None = setting(
        None, "bound on the change of a value", Trait.STEERABLE
    )
    ent_coef: Schedule = setting(
        0.0, "weight of the entropy bonus, or lin_X", Trait.STEERABLE | Trait.SCHEDULED
    )
    vf_coef: Annotated[Real, Field(ge=0)] = setting(
        0.5, "weight of the value loss", Trait.STEERABLE
    )
    max_grad_norm: Positive = setting(
        0.5, "bound on the norm of the whole gradient", Trait.STEERABLE
    )
    target_kl: Positive | None = setting(
        None, "ends an update at 1.5 times this KL", Trait.STEERABLE
    )
    desired_kl: Positive | None = setting(None, "adapts the learning rate to keep the KL near this")
    normalize_advantage: bool | Literal["running"] = setting(
        True, "standardise advantages in each minibatch, or by a running deviation", Trait.STEERABLE
    )
    on_bad_step: Literal["stop", "skip"] = setting(
        "stop",
        "at a NaN from an env or an update: stop, or skip it and train on",
        Trait.NEW_ON_RESUME | Trait.WHOLE_GAME,
    )
    normalize: bool = setting(False, "normalise observations and rewards")
    norm_obs: bool | None = setting(
        None, "overrides normalize for observations", Trait.SHAPES_WEIGHTS
    )
    norm_reward: bool | None = setting(None, "overrides normalize for rewards")
    norm_epsilon: Annotated[Real, Field(ge=1e-30, le=1)] = setting(
        1e-8,
        "added to a normaliser's variances; lower it for very small or far-off values",
        Trait.SHAPES_WEIGHTS,
    )
    center_rewards: bool = setting(
        False, "spare the critic the level that all values share", Trait.SHAPES_WEIGHTS
    )
    rescale_actions: bool | None = setting(
        None,
        "stretch the policy's -1 to 1 over a Box's bounds; if none, where those are unusual",
        Trait.SHAPES_WEIGHTS,
    )
    policy: str = setting(
        "auto",
        "mlp, cnn, attention, auto (by the observations), lstm or module:function",
        Trait.SHAPES_WEIGHTS,
    )
    pointer: bool | str = setting(
        False, "a Discrete action picks a row of the set, or of this entry", Trait.SHAPES_WEIGHTS
    )
    net_arch: tuple[Count, ...] | dict[Literal["pi", "vf"], tuple[Count, ...]] = setting(
        DEFAULT_WIDTHS,
        "hidden widths of the MLPs, or {pi: [...], vf: [...]}",
        Trait.SHAPES_WEIGHTS | Trait.LIST,
    )
    activation: Activation = setting(
        "tanh", "of the MLPs: tanh, relu, gelu, elu or leaky_relu", Trait.SHAPES_WEIGHTS
    )
    ortho_init: bool = setting(
        True, "orthogonal first weights; false gives torch's default ones", Trait.FIRST_WEIGHTS
    )
    log_std_init: Real = setting(
        0.0, "first log-deviation of continuous actions", Trait.FIRST_WEIGHTS
    )
    noise_correlation: Annotated[Real, Field(ge=0, lt=1)] = setting(
        0.0, "between one step's noise on continuous actions and the next's, in training"
    )
    noise_floor: Share = setting(
        0.0, "share of their first size that deviations stay above; it falls to 0 over the run"
    )
    explore_first: Share = setting(0.0, "share of the run over which a bonus for new states fades")
    use_sde: bool = setting(
        False, "explore with state-dependent noise (gSDE)", Trait.SHAPES_WEIGHTS
    )
    sde_sample_freq: Annotated[int, Field(ge=-1, le=2**62), NUMBER] = setting(
        -1, "steps between draws of gSDE's noise; -1 or 0 for once a rollout"
    )
    frame_stack: Count = setting(
        1, "how many of the latest observations the policy sees", Trait.SHAPES_WEIGHTS
    )
    actor_keys: Keys | None = setting(
        None,
        "entries of a Dict observation that the actor sees",
        Trait.SHAPES_WEIGHTS | Trait.NAMES,
    )
    critic_keys: Keys | None = setting(
        None,
        "entries of a Dict observation that the critic sees",
        Trait.SHAPES_WEIGHTS | Trait.NAMES,
    )
    mirror: Mirrors = setting(
        (),
        "how observations and actions reflect, as from left to right",
        Trait.SHAPES_WEIGHTS | Trait.LIST,
    )
    lstm_hidden_size: Count = setting(
        256, "units in each LSTM", Trait.SHAPES_WEIGHTS | Trait.NEEDS_LSTM
    )
    enable_critic_lstm: bool = setting(
        True, "give the critic an LSTM of its own", Trait.SHAPES_WEIGHTS | Trait.NEEDS_LSTM
    )
    shared_lstm: bool = setting(
        False,
        "have the critic read the actor's LSTM instead",
        Trait.SHAPES_WEIGHTS | Trait.NEEDS_LSTM,
    )
    chunk_length: Count | None = setting(None, "steps that gradients go back through a memory")
    groups: GroupTable | None = setting(
        None,
        "the agents that share each policy; if none, those whose spaces are the same",
        Trait.NEW_ON_RESUME | Trait.NEEDS_GAME | Trait.WHOLE_GAME | Trait.LIST,
    )
    fixed: FixedPlayers | None = setting(
        None,
        "who plays the groups that do not learn: random, a run or, in Python, a function",
        Trait.NEW_ON_RESUME | Trait.NEEDS_GAME | Trait.WHOLE_GAME | Trait.LIST,
    )
    agent_index: bool = setting(
        False,
        "show a policy that agents share which of them it is",
        Trait.SHAPES_WEIGHTS | Trait.NEEDS_GAME,
    )
    critic_state: bool = setting(
        False,
        "show the critic a PettingZoo env's state() (MAPPO)",
        Trait.SHAPES_WEIGHTS | Trait.NEEDS_GAME,
    )
    snapshot_share: Share = setting(
        0.0, "share of games played against earlier snapshots", Trait.NEEDS_GAME | Trait.WHOLE_GAME
    )
    snapshot_every: Count = setting(
        50_000, "steps between snapshots", Trait.NEEDS_GAME | Trait.WHOLE_GAME
    )
    n_snapshots: Annotated[int, Field(ge=1, le=1000), NUMBER] = setting(
        10, "how many of the latest snapshots to play against", Trait.NEEDS_GAME | Trait.WHOLE_GAME
    )
    hard_snapshots: bool | None = setting(
        None,
        "favour the snapshots that the agent loses to; if none, where several groups learn",
        Trait.NEEDS_GAME | Trait.WHOLE_GAME,
    )
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = setting(
        "auto",
        "auto, cpu, mps, cuda or cuda:N; under auto, an MLP or LSTM stays on the CPU",
        Trait.NEW_ON_RESUME,
    )
    bfloat16: bool = setting(
        False, "run a CNN or torch policy in bfloat16; slow where hardware lacks it"
    )
    env_kwargs: dict[str, Any] = setting(
        {}, "keyword arguments of the env", Trait.LIST | Trait.WHOLE_GAME
    )
    env_wrapper: Annotated[tuple[Wrapper, ...], AS_LIST] = setting(
        (),
        "wrappers, innermost first: Name or {Name: {argument: value}}",
        Trait.LIST | Trait.WHOLE_GAME,
    )
    n_workers: Count | Literal["auto"] | None = setting(
        None,
        "processes to spread the envs over, or auto for one to a core",
        Trait.NEW_ON_RESUME | Trait.WHOLE_GAME,
    )
    async_envs: bool = setting(
        False, "run each env in a worker process of its own", Trait.NEW_ON_RESUME | Trait.WHOLE_GAME
    )
    info_keys: Annotated[tuple[ColumnName, ...], AS_LIST] = setting(
        ("is_success",),
        "keys of an episode's last info to log, or sum:KEY or mean:KEY",
        Trait.NEW_ON_RESUME | Trait.NAMES | Trait.WHOLE_GAME,
    )
    feature_names: tuple[str, ...] | None = setting(
        None, "names of the observation's entries", Trait.NEW_ON_RESUME | Trait.NAMES
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                near = difflib.get_close_matches(str(key).lower(), cls.model_fields, 1, cutoff=0.7)
                hint = f"; the nearest is {near[0]!r}" if near else ""
                raise ValueError(f"unknown or unsupported setting {key!r:.80}{hint}")
        return values

    @field_validator("policy")
    @classmethod
    def _known_policy(cls, policy: str) -> str:
        policy = _POLICY_ALIASES.get(policy, policy)
        if (
            policy not in ("auto", "mlp", "cnn", "attention", "lstm", "mlp_lstm", "cnn_lstm")
            and ":" not in policy
        ):
            raise ValueError("expected auto, mlp, cnn, attention, lstm or module:function")
        return policy

    @field_validator("net_arch")
    @classmethod
    def _both_networks(cls, widths: Any) -> Any:
        if isinstance(widths, dict) and len(widths) < 2:
            raise ValueError("expected both pi and vf")
        return widths

    @model_validator(mode="after")
    def _one_lstm_for_the_critic(self) -> Self:
        if self.shared_lstm and self.enable_critic_lstm:
            raise ValueError("shared_lstm needs enable_critic_lstm to be false")
        return self

    @model_validator(mode="after")
    def _check_each_group(self) -> Self:
        for group in self.members:
            try:
                for name in self.overrides(group):
                    if name in type(self).model_fields and (
                        name not in PPOConfig.model_fields
                        or Trait.WHOLE_GAME in self.traits_of(name)
                    ):
                        raise UsageError(f"{name} is the same for all groups: set it beside groups")
                self.of_group(group)
            except UsageError as error:
                raise ValueError(f"in the group {group!r}, {error}") from None
        return self

    @property
    def members(self) -> dict[str, list[str]]:
        """The agents of each of `groups`."""
        groups = (self.groups or {}).items()
        return {name: own["agents"] if isinstance(own, dict) else own for name, own in groups}

    def overrides(self, group: str) -> dict[str, Any]:
        """The settings that one of `groups` has for itself."""
        own = (self.groups or {}).get(group)
        return {x: own[x] for x in own if x != "agents"} if isinstance(own, dict) else {}

    def of_group(self, group: str) -> Self:
        """The settings that a group's policy has: these, with its own on top."""
        return self.replace(groups=None, **self.overrides(group)) if self.groups else self

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        """A config from `values`, or a one-line error about the first bad one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ")
            is_whole = first["loc"] == ("groups",) and problem.startswith("the ")
            if first["loc"] and not is_whole:
                problem = f"{first['loc'][0]}: {problem}, not {first['input']!r:.80}"
            raise UsageError(problem) from error

    @classmethod
    def traits_of(cls, name: str) -> Trait:
        """What the setting `name` says of itself, such as whether it can change mid-run."""
        extra: Any = cls.model_fields[name].json_schema_extra
        return Trait(extra["traits"])

    @classmethod
    @functools.cache
    def names_with(cls, traits: Trait) -> tuple[str, ...]:
        """The names of the settings that have any of `traits`."""
        return tuple(name for name in cls.model_fields if cls.traits_of(name) & traits)

    def replace(self, **changes: Any) -> Self:
        """A validated copy, with `changes` on top."""
        return self.checked(self.explicit() | changes)

    def minibatch_size(self, n_envs: int) -> int:
        """`batch_size` as a number of rows."""
        if isinstance(self.batch_size, int):
            return self.batch_size
        return math.ceil(self.n_steps * n_envs / int(self.batch_size.removeprefix("1/")))

    def explicit(self) -> dict[str, Any]:
        """The settings that were named, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def stored(self) -> dict[str, Any]:
        """Every setting as plain data, with a mark in place of each function or other object."""
        values = {name: _listed(value) for name, value in self}
        values["net_arch"] = self.model_dump(mode="json", include={"net_arch"})["net_arch"]
        return {name: to_plain(value) for name, value in values.items()}

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """The config that `stored` gave `values` for, in this format or an earlier one."""
        return cls.checked(as_trained(from_plain(dict(values))))

    def is_storable(self) -> bool:
        """Whether a file can hold all of it."""
        return first_gap(from_plain(self.stored()), "") is None

    def require(self, *names: str) -> None:
        """Stop if one of these settings lost a function or an object when it was stored."""
        for name in names:
            if gap := first_gap(getattr(self, name), name):
                raise UsageError(
                    f"{gap}, which is not stored: give it again in Python, with "
                    f"PPO.load(path, settings={{{name!r}: ...}}) or Run(folder).resume({name}=...)"
                )

    def require_schedules(self) -> None:
        """Stop if a schedule was a function, and so was lost when it was stored."""
        self.require(*self.names_with(Trait.SCHEDULED), "groups")

    @property
    def normalizes_observations(self) -> bool:
        """`norm_obs` if it is set, and otherwise `normalize`."""
        return self.normalize if self.norm_obs is None else self.norm_obs

    @property
    def normalizes_rewards(self) -> bool:
        """`norm_reward` if it is set, and otherwise `normalize`."""
        return self.normalize if self.norm_reward is None else self.norm_reward

    @property
    def chooses_entries(self) -> bool:
        """Whether the actor or the critic sees only some entries of a Dict observation."""
        return bool(self.actor_keys or self.critic_keys)

    def refuse(self, names: Iterable[str], missing: str) -> None:
        """Stop if one of these settings is changed, since without `missing` it does nothing."""
        for name in names:
            if getattr(self, name) != PPOConfig.model_fields[name].default:
                raise UsageError(f"{name} needs {missing}")

    @classmethod
    def preset(cls, env_id: str, **changes: Any) -> Self:
        """The tuned settings for `env_id`, or a named preset such as "robot", under `changes`."""
        values = named_preset(env_id)
        return cls.checked(
            {key: values[key] for key in values if key in cls.model_fields} | changes
        )

    @classmethod
    def from_rsl_rl(
        cls, train_cfg: Mapping[str, Any] | str | PathLike[str], env: Any = None, **changes: Any
    ) -> Self:
        """rsl_rl's config, as a dict or a YAML file, with `changes` on top: see docs/robots.md.

        Only a `symmetry_cfg` needs the `env`.
        """
        return cls.checked(read_rsl_rl(train_cfg, cls.checked, env) | changes)
