"""Turns rsl_rl's `train_cfg` into settings.

It has had two layouts. Up to version 3, one section, `policy`, describes both networks. Since
version 4 there are the sections `actor` and `critic`. Whatever is left out has the default of 6.1.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from trustclip.errors import UsageError, printable
from trustclip.settings.rsl_rl_symmetry import mirrors_of
from trustclip.settings.yaml_files import read_mapping

Settings = dict[str, Any]
Check = Callable[[Settings], Any]
"""`PPOConfig.checked`, which validates settings and gives them back as attributes."""
_CLASSES = {
    "class_name": "OnPolicyRunner",
    "runner_class_name": "OnPolicyRunner",
    "algorithm_class_name": "PPO",
    "policy_class_name": "ActorCritic",
}
_DEFAULTS = {
    "n_epochs": 5,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "learning_rate": 0.001,
    "desired_kl": 0.01,
    "clip_range": 0.2,
    "ent_coef": 0.01,
    "vf_coef": 1.0,
    "max_grad_norm": 1.0,
    "net_arch": (256, 256, 256),
    "activation": "elu",
    "ortho_init": False,
    "rescale_actions": False,  # a bound, such as 100, is a safety clip there and not a range
    "on_bad_step": "skip",
}
_ALGORITHM = {
    "num_learning_epochs": "n_epochs",
    "clip_param": "clip_range",
    "gamma": "gamma",
    "lam": "gae_lambda",
    "value_loss_coef": "vf_coef",
    "entropy_coef": "ent_coef",
    "learning_rate": "learning_rate",
    "max_grad_norm": "max_grad_norm",
    "desired_kl": "desired_kl",
}
# These change nothing that PPO learns. They are for the script, its logger or the env's wrapper.
_BOOKKEEPING = (
    "seed", "device", "max_iterations", "save_interval", "experiment_name", "run_name", "logger",
    "wandb_project", "wandb_tags", "neptune_project", "upload_model", "load_run", "load_checkpoint",
    "checkpoint", "resume_path", "clip_actions", "compute_final_obs", "check_for_nan",
    "torch_compile_mode", "multi_gpu",
)  # fmt: skip
# A key that is no setting of ours is checked as one of its kind.
_COUNT, _FLAG, _POSITIVE = "n_epochs", "normalize", "max_grad_norm"
_ONE_FOR_BOTH = {
    "activation": "activation",
    "norm_obs": "obs_normalization",
    "policy": "class_name",
    "lstm_hidden_size": "rnn_hidden_dim",
}


class _Section:
    """Keys are taken out as they are read, so that the rest can be named."""

    def __init__(self, name: str, values: Any, check: Check) -> None:
        if not isinstance(values, Mapping):
            raise UsageError(f"{name} must hold names and values, not {values!r:.60}")
        # Isaac Lab writes {} for whatever was not set.
        self.rest = {key: value for key, value in values.items() if not _is_unset(value)}
        self.prefix = f"{name}." if name else ""
        self.children: list[_Section] = []
        self.check = check

    def section(self, key: str) -> "_Section":
        values = self.rest.pop(key, None)
        child = _Section(self.prefix + key, {} if values is None else values, self.check)
        self.children.append(child)
        return child

    def take(self, key: str, like: str, default: Any) -> Any:
        """The value of `key`, checked as a value of the setting `like`."""
        if key not in self.rest:
            return default
        try:
            return getattr(self.check({like: self.rest.pop(key)}), like)
        except UsageError as error:
            raise UsageError(self.prefix + key + str(error).removeprefix(like)) from error

    def allow(self, key: str, *values: Any) -> Any:
        """Take `key` if it has one of the `values` that we honour. The first is the default."""
        given = self.rest.get(key, values[0])
        given = given.__name__ if isinstance(given, type) else given
        given = tuple(given) if isinstance(given, list) else given
        if given not in values:
            return values[0]
        self.rest.pop(key, None)
        return given

    def drop(self, *keys: str) -> None:
        for key in keys:
            self.rest.pop(key, None)

    def unread(self) -> list[str]:
        shown = [f"{self.prefix}{key} = {value!r:.40}" for key, value in self.rest.items()]
        return [printable(each) for each in shown]

    def unread_below(self) -> list[str]:
        return [key for child in self.children for key in child.unread() + child.unread_below()]


def _is_unset(value: Any) -> bool:
    return isinstance(value, Mapping) and not value


def is_rsl_rl_config(values: Mapping[str, Any]) -> bool:
    return any(isinstance(values.get(key), Mapping) for key in ("algorithm", "runner"))


def read_rsl_rl(
    train_cfg: Mapping[str, Any] | str | PathLike[str], check: Check, env: Any = None
) -> Settings:
    """Refuses what would change the learning, and warns of whatever else it leaves out."""
    if isinstance(train_cfg, Mapping):
        return _translate(_top(train_cfg, check), env)
    if not isinstance(train_cfg, str | PathLike):
        kind = type(train_cfg).__name__
        raise TypeError(f"train_cfg must be a dict or a path, not {kind}: try its to_dict()")
    values = read_mapping(Path(train_cfg))
    try:
        return _translate(_top(values, check), env)
    except UsageError as error:
        raise UsageError(f"{train_cfg}: {error}") from error


def run_of(train_cfg: Mapping[str, Any], check: Check) -> tuple[Settings, int | None]:
    """The run's own settings, and its length in rollouts if the config gives one."""
    top = _top(train_cfg, check)
    seed = top.rest.get("seed")
    return {} if seed is None else {"seed": seed}, top.take("max_iterations", _COUNT, None)


def _top(train_cfg: Mapping[str, Any], check: Check) -> _Section:
    """Some files keep these keys in a section called `runner`."""
    top = _Section("", train_cfg, check)
    top.rest |= _Section("runner", top.rest.pop("runner", {}), check).rest
    return top


def _translate(top: _Section, env: Any) -> Settings:
    if "num_steps_per_env" not in top.rest:
        raise UsageError("num_steps_per_env is missing, and rsl_rl has no default for it")
    settings: Settings = dict(_DEFAULTS)
    settings["n_steps"] = top.take("num_steps_per_env", "n_steps", None)
    algorithm = top.section("algorithm")
    settings |= _algorithm(algorithm, settings) | _symmetry(algorithm.section("symmetry_cfg"), env)
    settings |= _groups(top.section("obs_groups"))

    actor, critic, init_std = _networks(top, settings)
    refused = top.unread_below()
    for name, key in _ONE_FOR_BOTH.items():
        if actor.get(name) != critic.get(name):
            refused.append(f"another {key} for the critic than for the actor")
    for key, honoured in _CLASSES.items():
        if (name := top.rest.pop(key, honoured)) != honoured:
            refused.append(printable(f"{key} = {name!r:.40}"))
    if refused:
        raise UsageError(f"trustclip cannot honour {'; '.join(refused)}")
    settings |= actor | {"net_arch": {"pi": actor["net_arch"], "vf": critic["net_arch"]}}
    settings["log_std_init"] = math.log(init_std)
    if not settings["norm_obs"]:  # so that a change of `normalize` takes effect
        del settings["norm_obs"]
    if "lstm_hidden_size" in settings:
        settings["chunk_length"] = settings["n_steps"]

    top.drop(*_BOOKKEEPING)
    if top.rest.pop("resume", False):
        raise UsageError(
            "resume is set, but rsl_rl's checkpoints cannot be read: set it to False to train "
            "afresh. A run of trustclip's goes on with Run(folder).resume"
        )
    top.allow("init_at_random_ep_len", False)
    if left_out := top.unread():
        warnings.warn(f"left out of rsl_rl's config: {'; '.join(left_out)}", stacklevel=4)
    return settings


def _algorithm(given: _Section, defaults: Mapping[str, Any]) -> Settings:
    settings = {name: given.take(key, name, defaults[name]) for key, name in _ALGORITHM.items()}
    settings["batch_size"] = f"1/{given.take('num_mini_batches', _COUNT, 4)}"
    is_clipped = given.take("use_clipped_value_loss", _FLAG, True)
    settings["clip_range_vf"] = settings["clip_range"] if is_clipped else None
    if given.allow("schedule", "adaptive", "fixed") == "fixed":
        settings["desired_kl"] = None
    given.allow("class_name", "PPO")
    given.allow("optimizer", "adam")
    given.allow("use_mixed_precision", False)
    given.allow("rnd_cfg", None)
    given.drop("normalize_advantage_per_mini_batch", "share_cnn_encoders", "grad_reduce_bucket_mb")
    return settings


def _symmetry(given: _Section, env: Any) -> Settings:
    """A symmetric policy is what both its uses aim at. With neither, rsl_rl only logs."""
    augments = given.take("use_data_augmentation", _FLAG, False)
    has_loss = given.take("use_mirror_loss", _FLAG, False)
    weight = given.take("mirror_loss_coeff", "vf_coef", 0.0)
    function = given.rest.pop("data_augmentation_func", None)
    given.drop("env", "_env")  # rsl_rl's runner writes its env here
    if not (augments or (has_loss and weight)):
        return {}
    if env is None:
        raise UsageError(
            "algorithm.symmetry_cfg needs the env, to try its function on: in Python, use "
            "PPOConfig.from_rsl_rl(train_cfg, env=env)"
        )
    return {"mirror": mirrors_of(function, env)}


def _groups(given: _Section) -> Settings:
    """A set that is not named here is left to the env's adapter, which follows rsl_rl's rule."""
    before_version_4 = given.take("policy", "actor_keys", None)
    keys = {
        "actor_keys": given.take("actor", "actor_keys", before_version_4),
        "critic_keys": given.take("critic", "critic_keys", None),
    }
    if before_version_4 and keys["critic_keys"] is None:
        keys["critic_keys"] = ()  # the group `critic` if there is one, or else the actor's groups
    given.drop("rnd_state", "student", "teacher")  # plain PPO reads none of these
    return {name: groups for name, groups in keys.items() if groups is not None}


def _networks(top: _Section, defaults: Mapping[str, Any]) -> tuple[Settings, Settings, float]:
    """The actor's settings, the critic's, and the actions' first deviation."""
    normalizes = top.take("empirical_normalization", "norm_obs", None) or False
    defaults = {**defaults, "norm_obs": normalizes}
    if top.rest.get("policy") is None:
        top.drop("policy")
        actor, critic = top.section("actor"), top.section("critic")
        critic.allow("stochastic", False)
        actor.allow("stochastic", True)
        _first_deviation(critic)  # version 4 writes these keys for the critic too
        return _model(actor, defaults), _model(critic, defaults), _first_deviation(actor)

    policy = top.section("policy")
    kinds = "ActorCritic", "ActorCriticRecurrent"
    named_above = top.allow("policy_class_name", *kinds)
    is_recurrent = kinds[1] in (named_above, policy.allow("class_name", *kinds))
    shared = _shared(policy, is_recurrent, defaults)
    pi, vf = (shared | _own(policy, role, defaults) for role in ("actor_", "critic_"))
    return pi, vf, _first_deviation(policy)


def _model(given: _Section, defaults: Mapping[str, Any]) -> Settings:
    is_recurrent = given.allow("class_name", "MLPModel", "RNNModel") == "RNNModel"
    for key in "network_cfg", "cnn_cfg":
        given.allow(key, None)
    return _shared(given, is_recurrent, defaults) | _own(given, "", defaults)


def _own(given: _Section, role: str, defaults: Mapping[str, Any]) -> Settings:
    """What the older layout gives once for each network, with its `role` in front."""
    return {
        "net_arch": given.take(role + "hidden_dims", "net_arch", tuple(defaults["net_arch"])),
        "norm_obs": given.take(role + "obs_normalization", _FLAG, defaults["norm_obs"]),
    }


def _shared(given: _Section, is_recurrent: bool, defaults: Mapping[str, Any]) -> Settings:
    if given.rest.get("activation") == "lrelu":
        given.rest["activation"] = "leaky_relu"
    settings = {"activation": given.take("activation", "activation", defaults["activation"])}
    if not is_recurrent:
        given.allow("rnn_type", None)
        given.drop("rnn_hidden_dim", "rnn_num_layers")
        return settings
    given.allow("rnn_type", "lstm", "LSTM")
    given.allow("rnn_num_layers", 1)
    size = given.take("rnn_hidden_size", "lstm_hidden_size", 256)
    size = given.take("rnn_hidden_dim", "lstm_hidden_size", size)
    return settings | {"policy": "mlp_lstm", "lstm_hidden_size": size}


def _first_deviation(given: _Section) -> float:
    before_version_5 = given.take("init_noise_std", _POSITIVE, 1.0)
    given.allow("noise_std_type", "scalar", "log")
    given.allow("state_dependent_std", False)
    distribution = given.section("distribution_cfg")
    distribution.allow("class_name", "GaussianDistribution")
    distribution.allow("std_type", "scalar", "log")
    distribution.allow("std_range", (1e-6, 1e6))
    distribution.allow("learn_std", True)
    return float(distribution.take("init_std", _POSITIVE, before_version_5))
