"""The processes that train one agent together. The loop talks to them only through `Ranks`."""

import atexit
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array, Tensor
from trustclip.errors import UsageError, diverged


class Ranks:
    """Training in one process, where there is nothing to exchange."""

    rank, size = 0, 1

    def add_up(self, array: Array) -> None:
        """Replace `array` by its sum over the ranks."""

    def average(self, tensor: Tensor) -> None:
        """Replace an array or a torch tensor by its mean over the ranks."""

    def mean(self, value: float) -> float:
        return value

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        return [value]

    @contextlib.contextmanager
    def diverging_together(self) -> Iterator[None]:
        """If one rank's numbers fail, all ranks raise. The others would wait for it otherwise."""
        try:
            yield
        except FloatingPointError:
            self.mean(1.0)
            raise
        if self.mean(0.0):
            raise diverged("on another rank")

    def refuse_shared_gpus(self, device: Any) -> None:
        """Every rank must call this, with its policy's torch device or None."""


ALONE = Ranks()


class TorchRanks(Ranks):
    """The ranks of `torch.distributed`'s default group."""

    def __init__(self) -> None:
        import torch

        self._torch, self._group = torch, torch.distributed
        self.rank, self.size = self._group.get_rank(), self._group.get_world_size()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ConnectionError(f"rank {self.rank} lost another rank: {error}") from error

    def add_up(self, array: Tensor) -> None:
        with self._talking():
            self._group.all_reduce(self._torch.as_tensor(array))

    def average(self, tensor: Tensor) -> None:
        self.add_up(tensor)
        tensor /= self.size

    def mean(self, value: float) -> float:
        values = np.array([value])
        self.average(values)
        return float(values[0])

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        with self._talking():
            self._group.all_gather_object(values, value)
        return values

    def refuse_shared_gpus(self, device: Any) -> None:
        """NCCL takes one rank to a GPU. Numbers would not tell, as each rank may see other GPUs."""
        uses_nccl = device and device.type == "cuda" and "nccl" in self._group.get_backend()
        own = str(self._torch.cuda.get_device_properties(device).uuid) if uses_nccl else None
        gpus = [each for each in self.gather(own) if each]
        if len(set(gpus)) < len(gpus):
            raise UsageError(
                f"each rank needs a GPU of its own, but {len(gpus)} ranks are on {len(set(gpus))}: "
                "lower --nproc-per-node, and leave device at auto, or set it to cpu"
            )


def n_launched() -> int:
    """How many ranks torchrun started. It is 1 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextlib.contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """The ranks that torchrun started, or this process alone."""
    if n_launched() == 1:
        yield Ranks()
        return
    import torch

    if not torch.distributed.is_initialized():
        _make_group(torch)
    yield TorchRanks()
    # Gloo's threads must let go of their last tensors before Python exits, or they abort.
    torch.distributed.barrier()


def _make_group(torch: Any) -> None:
    """It lasts for the process: a second group would be given the first one's addresses."""
    if cuda := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    nccl = cuda and torch.distributed.is_nccl_available()
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
    atexit.register(_end_group, torch)


def _end_group(torch: Any) -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
