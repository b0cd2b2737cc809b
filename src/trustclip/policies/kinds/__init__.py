"""One file for each kind of action: its kernels, and the same scores for torch's autograd."""

from trustclip.policies.kinds.base import Part
from trustclip.policies.kinds.bits import Bits
from trustclip.policies.kinds.choice import Choice
from trustclip.policies.kinds.reals import Reals
from trustclip.policies.kinds.state_dependent import StateDependent

KINDS: dict[str, type[Part]] = {
    "choice": Choice,
    "bits": Bits,
    "reals": Reals,
    "state_dependent": StateDependent,
}
