"""Checks the public functions' arguments, and puts them in the form that the operators take."""

import math
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from trustclip.backends import RowOptions
from trustclip.backends.ops import CISPO, CLIP, K3, K3_CLAMPED, K3_RATIO, SAPO

Surrogate: TypeAlias = Literal["clip", "cispo", "sapo"]
KlEstimator: TypeAlias = Literal["k3", "k3_ratio", "k3_clamped"]

_SURROGATES = {"clip": CLIP, "cispo": CISPO, "sapo": SAPO}
_KL_ESTIMATORS = {"k3": K3, "k3_ratio": K3_RATIO, "k3_clamped": K3_CLAMPED}
_PER_SEQUENCE = ("advantages", "weights")


class Options(NamedTuple):
    """The scalar options, by their public names. Infinity turns `dual_clip` and `softcap` off."""

    clip_epsilon: float = 0.2
    clip_epsilon_high: float = 0.2
    dual_clip: float = math.inf
    entropy_coef: float = 0.0
    kl_coef: float = 0.0
    temperature: float = 1.0
    softcap: float = math.inf
    surrogate: float = CLIP
    kl_estimator: float = K3
    sapo_positive: float = 1.0
    sapo_negative: float = 1.05

    def for_kernels(self) -> RowOptions:
        return RowOptions(
            1 - self.clip_epsilon,
            1 + self.clip_epsilon_high,
            self.dual_clip,
            self.entropy_coef,
            self.temperature,
        )


def loss_options(
    clip_epsilon: float,
    clip_epsilon_high: float | None,
    dual_clip: float | None,
    entropy_coef: float,
    kl_coef: float,
    temperature: float,
    surrogate: Surrogate,
    sapo_temperatures: tuple[float, float],
    kl_estimator: KlEstimator,
    softcap: float | None = None,
) -> Options:
    high = clip_epsilon if clip_epsilon_high is None else clip_epsilon_high
    codes = (
        _code("surrogate", surrogate, _SURROGATES),
        _code("kl_estimator", kl_estimator, _KL_ESTIMATORS),
    )
    if dual_clip is not None and surrogate != "clip":
        raise ValueError(f"dual_clip applies to surrogate='clip', not {surrogate!r}")
    if not isinstance(sapo_temperatures, (tuple, list)) or len(sapo_temperatures) != 2:
        raise ValueError("sapo_temperatures must be a pair: for positive advantages, then negative")
    return Options(
        clip_epsilon, high, or_infinity(dual_clip), entropy_coef, kl_coef, temperature,
        or_infinity(softcap), *codes, *sapo_temperatures,
    )  # fmt: skip


def _code(option: str, name: str, codes: dict[str, int]) -> int:
    if name not in codes:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, codes))}, not {name!r}")
    return codes[name]


def or_infinity(limit: float | None) -> float:
    return math.inf if limit is None else limit


def pack(options: Options) -> Tensor:
    """Options travel in a host tensor: torch.compile would compile again for each new float."""
    if not torch.compiler.is_compiling():
        return torch.tensor(options, dtype=torch.float64, device="cpu")
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * option for option in options])


def unpack(packed: Tensor) -> Options:
    return checked(Options._make(packed.tolist()))


def checked(options: Options) -> Options:
    """Only operators call this, since a compiler would specialise on the values that it reads."""
    if not 0 < options.clip_epsilon <= 1:
        raise ValueError(f"clip_epsilon must be above 0 and at most 1, not {options.clip_epsilon}")
    for name, value, low, high in (
        ("clip_epsilon_high", options.clip_epsilon_high, 0, math.inf),
        ("entropy_coef", options.entropy_coef, -math.inf, math.inf),
        ("temperature", options.temperature, 0, math.inf),
        ("sapo_temperatures", options.sapo_positive, 0, math.inf),
        ("sapo_temperatures", options.sapo_negative, 0, math.inf),
    ):
        if not low < value < high:
            raise ValueError(f"{name} must be between {low} and {high}, not {value}")
    if not options.dual_clip > 1:
        raise ValueError(f"dual_clip must be above 1, not {options.dual_clip}")
    if not options.softcap > 0:
        raise ValueError(f"softcap must be above 0, or None, not {options.softcap}")
    if not 0 <= options.kl_coef < math.inf:
        raise ValueError(f"kl_coef must be finite and at least 0, not {options.kl_coef}")
    return options


class Rows(NamedTuple):
    """The per-row tensors, flat. Without advantages there is no loss, only log-probabilities."""

    actions: Tensor
    mask: Tensor | None = None
    old_log_probs: Tensor | None = None
    advantages: Tensor | None = None
    weights: Tensor | None = None
    ref_log_probs: Tensor | None = None

    def select(self, index: Tensor) -> "Rows":
        return Rows._make(None if each is None else each[index] for each in self)


def flat_rows(
    owner: str, values: Tensor, required: dict[str, Tensor], **optional: Tensor | None
) -> Rows:
    """`Rows` from tensors that have the leading shape of `values`, which is called `owner`."""
    leading, device = values.shape[:-1], values.device
    given = required | {name: rows for name, rows in optional.items() if rows is not None}
    flat = {}
    for name, rows in given.items():
        check_tensor(name, rows)
        if rows.device != device:
            raise ValueError(f"mixed devices: {name} is on {rows.device}, {owner} on {device}")
        if rows.shape != leading and rows.shape != (*leading, 1):
            rows = _for_each_token(name, rows, owner, leading)
        rows = rows.detach() if rows.requires_grad else rows
        flat[name] = rows if rows.ndim == 1 else rows.reshape(-1)
    return Rows(**flat)


def _for_each_token(name: str, rows: Tensor, owner: str, leading: torch.Size) -> Tensor:
    """A bare (B,) is refused: whenever B equals T, it could mean either axis."""
    expected = f"the leading shape of {owner}, {tuple(leading)}"
    if name in _PER_SEQUENCE and len(leading) > 1:
        if rows.shape == (*leading[:-1], 1):
            return rows.expand(leading)
        expected += f", or {(*leading[:-1], 1)} for one value a sequence"
    raise ValueError(f"{name} must have {expected}, not {tuple(rows.shape)}")


def check_tensor(name: str, tensor: Tensor) -> None:
    if type(tensor) is torch.Tensor:
        return
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    if hasattr(tensor, "device_mesh"):
        raise ValueError(
            f"{name} is a DTensor: pass its full_tensor() if every rank has the same rows. If "
            "each has its own, as under FSDP2, pass to_local() of what is sharded by rows, and a "
            "weight's full_tensor(grad_placements=[Partial('avg')]), with one Partial for each "
            "axis of its mesh: without that, its gradient is wrong"
        )


def check_floats(name: str, tensor: Tensor, shape: str) -> None:
    check_tensor(name, tensor)
    if not tensor.is_floating_point() or tensor.ndim == 0:
        raise ValueError(f"{name} must be a floating-point tensor of shape {shape}")


def result_type(dtype: torch.dtype) -> torch.dtype:
    """What is computed from `dtype` is summed and returned in this."""
    return torch.float64 if dtype == torch.float64 else torch.float32
