"""One head per kind of action."""

from collections.abc import Sequence

from trustclip.envs.actions import ActionPart
from trustclip.policies.heads.base import ActionHead
from trustclip.policies.heads.bernoulli import BernoulliHead
from trustclip.policies.heads.categorical import CategoricalHead
from trustclip.policies.heads.gaussian import GaussianHead
from trustclip.policies.heads.joint import JointHead

__all__ = ["ActionHead", "head_for"]


def head_for(parts: Sequence[ActionPart], log_std_init: float = 0.0) -> ActionHead:
    heads: list[ActionHead] = []
    for kind, size in parts:
        match kind:
            case "choice":
                heads.append(CategoricalHead(size))
            case "bits":
                heads.append(BernoulliHead(size))
            case "reals":
                heads.append(GaussianHead(size, log_std_init))
    return heads[0] if len(heads) == 1 else JointHead(heads)
