"""What an example does differently when torchrun starts it. Alone, it is rank 0 of 1."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import emberstore as es
from emberstore.distributed import ShardedStore


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Only rank 0 prints, but any rank's exception is shown."""
    with contextlib.ExitStack() as stack:
        if dist.is_torchelastic_launched():
            dist.init_process_group("gloo")
            stack.callback(dist.destroy_process_group)
        if rank():
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own_part() -> slice:
    """This rank's part of a batch."""
    return slice(rank(), None, world_size())


def open_store(path: Path) -> es.Store:
    return ShardedStore(path) if dist.is_initialized() else es.Store(path)


def replicated(model: torch.nn.Module) -> torch.nn.Module:
    return torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
