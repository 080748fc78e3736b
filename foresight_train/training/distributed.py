"""Collectives over the ranks that torchrun started. They also work in a single process.

Each rank accumulates gradients for its shard of a batch, and they are summed once per step. Without
ZeRO, forward and backward passes do not communicate, so ranks may differ in their numbers of turns,
images and micro-batches.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def get_world_size() -> int:
    """Return the number of ranks, which is 1 without a process group."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_rank() -> int:
    """Return the global rank, which is 0 without a process group."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_main_process() -> bool:
    """Return whether this is rank 0, which writes the output files."""
    return get_rank() == 0


@contextmanager
def join_process_group() -> Iterator[None]:
    """Initialize the process group from torchrun's variables, if `WORLD_SIZE` is above 1."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if has_cuda := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if has_cuda else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    yield
    distributed.destroy_process_group()


def shard_across_ranks[T](items: Sequence[T]) -> Sequence[T]:
    """Return this rank's round-robin shard of `items`, which may be empty."""
    return items[get_rank() :: get_world_size()]


def all_gather_list[T](items: Iterable[T]) -> list[T]:
    """Return the picklable `items` of all ranks, concatenated in rank order."""
    gathered: list[Any] = [list(items)] * get_world_size()
    if get_world_size() > 1:
        distributed.all_gather_object(gathered, gathered[0])
    return [item for rank_items in gathered for item in rank_items]


def wait_for_all_ranks() -> None:
    """Block until every rank has made this call."""
    if get_world_size() > 1:
        distributed.barrier()


def all_reduce_sum(value: float) -> float:
    """Return the sum of `value` over all ranks."""
    return sum(all_gather_list([value]))


def all_reduce_tensors(tensors: Iterable[Tensor]) -> None:
    """Sum each of `tensors` over all ranks, in place."""
    if get_world_size() > 1:
        for handle in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
            handle.wait()


def all_reduce_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """Sum gradients over all ranks. As in one process, an unused parameter's `grad` stays None."""
    used_indices = all_gather_list(i for i, p in enumerate(parameters) if p.grad is not None)
    gradients = []
    for parameter in (parameters[i] for i in sorted(set(used_indices))):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    all_reduce_tensors(gradients)
