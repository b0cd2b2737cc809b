"""Reads the `.zip` in which Stable-Baselines3 (SB3) saves a PPO or MaskablePPO agent.

Its `data` is JSON, with a pickle in place of each object. Those are never opened: only the text
that SB3 writes beside them is read.
"""

import contextlib
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trustclip.backends.tensors import Array
from trustclip.errors import UsageError, require_extra
from trustclip.settings.config import PPOConfig
from trustclip.settings.stored import NotStored
from trustclip.settings.traits import Trait

_PLAIN_POLICIES = "stable_baselines3.common.policies"
_MASKABLE_POLICIES = "sb3_contrib.common.maskable.policies"
_MOST_BYTES = {"data": 2**28, "policy.pth": 2**31}
_SAME_NAME = (
    "n_envs", "n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "learning_rate",
    "clip_range", "clip_range_vf", "ent_coef", "vf_coef", "max_grad_norm", "target_kl",
    "normalize_advantage", "use_sde", "sde_sample_freq",
)  # fmt: skip
_ACTIVATION = re.compile(
    r"<class 'torch\.nn\.modules\.activation\.(Tanh|ReLU|GELU|ELU|LeakyReLU)'>"
)
_EXTRACTOR = re.compile(r"<class 'stable_baselines3\.common\.torch_layers\.\w+'>")
_ADAM = "<class 'torch.optim.adam.Adam'>"
_CONSTANT = re.compile(r"ConstantSchedule\(val=([\d.e+-]+)\)")
_LINEAR = re.compile(r"LinearSchedule\(start=([\d.e+-]+), end=0(\.0)?, end_fraction=1(\.0)?\)")


def is_sb3_file(path: Path) -> bool:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with path.open("rb") as file:  # a checkpoint's bytes can happen to end like a zip's
        return file.read(4) == b"PK\x03\x04"


class Sb3File:
    """The settings and weights in an SB3 `.zip`."""

    def __init__(self, path: Path) -> None:
        require_extra("torch", "Reading an SB3 file", "torch")
        import torch

        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                if any(archive.getinfo(name).file_size > n for name, n in _MOST_BYTES.items()):
                    raise ValueError("it unpacks to more than any such agent")
                self.data: dict[str, Any] = dict(json.loads(archive.read("data")))
                module = self.data["policy_class"]["__module__"]
                self.options: dict[str, Any] = dict(self.data["policy_kwargs"])
                stored = io.BytesIO(archive.read("policy.pth"))
            tensors = torch.load(stored, map_location="cpu", weights_only=True)
            self.weights: dict[str, Array] = {
                name: each.detach().float().numpy() for name, each in tensors.items()
            }
        except Exception as error:  # zipfile, json and torch each have errors of their own
            raise UsageError(f"{path} is damaged or is not SB3's ({error!s:.120})") from error
        if module not in (_PLAIN_POLICIES, _MASKABLE_POLICIES):
            raise self.refusal(f"its policy is from {module}, not PPO's or MaskablePPO's own")
        self.masked = module == _MASKABLE_POLICIES
        self.has_cnn = any(".cnn." in name for name in self.weights)
        self.scales_images = bool(self.options.get("normalize_images", True))
        self._check_options()

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self.path} cannot be used: {reason}")

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turns an error that unexpected contents cause into a refusal."""
        try:
            yield
        except UsageError:
            raise
        except (LookupError, SyntaxError, TypeError, ValueError) as error:
            raise self.refusal(f"it does not fit this env ({error!r:.120})") from error

    def _check_options(self) -> None:
        options = self.options
        unsupported = {
            "squash_output": options.get("squash_output"),
            "use_expln": options.get("use_expln"),
            "share_features_extractor": self.has_cnn
            and not options.get("share_features_extractor", True),
            "features_extractor_class": "features_extractor_class" in options
            and not _EXTRACTOR.fullmatch(str(options["features_extractor_class"])),
            "activation_fn": "activation_fn" in options
            and not _ACTIVATION.fullmatch(str(options["activation_fn"])),
        }
        for name in filter(unsupported.get, unsupported):
            raise self.refusal(f"{name}={options[name]!s:.80} is not supported")

    def extractor(self, path: tuple[Any, ...]) -> str:
        """The name of the feature extractor for the observation, or for an entry of a Dict."""
        return f"features_extractor.extractors.{path[0]}" if path else "features_extractor"

    def has_cnn_for(self, path: tuple[Any, ...]) -> bool:
        return f"{self.extractor(path)}.cnn.0.weight" in self.weights

    def layers(self, network: str) -> list[str]:
        """The names of the hidden layers of "policy_net" or "value_net", in order."""
        names = (f"mlp_extractor.{network}.{2 * at}" for at in range(len(self.weights)))
        return [name for name in names if f"{name}.weight" in self.weights]

    def shape_settings(self) -> dict[str, Any]:
        """Those that are part of the weights."""
        actor, critic = (
            [len(self.weights[f"{name}.weight"]) for name in self.layers(network)]
            for network in ("policy_net", "value_net")
        )
        activation = _ACTIVATION.fullmatch(self.options.get("activation_fn", ""))
        starts = ("ortho_init", "log_std_init")
        return {
            "policy": "cnn" if self.has_cnn else "mlp",
            # To a CNN, a plain [64, 64] would mean no hidden layers.
            "net_arch": actor
            if actor == critic and not self.has_cnn
            else {"pi": actor, "vf": critic},
            "activation": activation[1] if activation else "tanh",
            "rescale_actions": False,
            **{name: self.options[name] for name in starts if name in self.options},
        }

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """All that can be read. To train on, the user must give a schedule that cannot be."""
        values = {name: _plain(self.data[name]) for name in _SAME_NAME if name in self.data}
        unread = [name for name, value in values.items() if isinstance(value, dict)]
        values = {name: values[name] for name in values if name not in unread}
        schedules = PPOConfig.names_with(Trait.SCHEDULED)
        values |= {name: NotStored("a pickled object") for name in unread if name in schedules}
        if str(self.options.get("optimizer_class", _ADAM)) != _ADAM:
            values["learning_rate"] = NotStored("another optimiser's, and not one for Adam")
        if missed := [name for name in unread if name not in (*values, *given)]:
            warnings.warn(
                f"{self.path} holds these only as pickles, so they were not read and have their "
                f"defaults: {', '.join(missed)}. To train on, give them as settings",
                stacklevel=4,
            )
        return values | self.shape_settings()


def _plain(value: Any) -> Any:
    """SB3's own schedules describe themselves. Any other object stays the dict that it is."""
    if isinstance(value, dict):
        text = str(value.get("value_schedule"))
        if constant := _CONSTANT.fullmatch(text):
            return constant[1]
        if linear := _LINEAR.fullmatch(text):
            return f"lin_{linear[1]}"
    return value
