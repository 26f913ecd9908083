"""Lets each rank of DistributedDataParallel work alone, and then gives all the gradients that DDP would have.

DDP's own reducer sends gradients while the backward pass runs, so a rank that fails halfway could never catch up.
"""

import contextlib
import datetime
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from oomwise._base.errors import OomwiseError
from oomwise._base.patching import shadowed
from oomwise._base.sizes import MIB
from oomwise._torch import private_api
from oomwise.cures.guard.recovery import retry_on_oom

_BUCKET_BYTES = 16 * MIB
_FAREWELL = datetime.timedelta(seconds=10)


class Ranks:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        self._group = ddp.process_group
        self._all_know_of_failure = False
        self._device = next(ddp.module.parameters()).device
        self._parameters = [one for name, one in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]

    @contextlib.contextmanager
    def apart(self, trains: bool) -> Iterator[None]:
        ddp = self._ddp
        if ddp.will_sync_module_buffers():
            self._share_buffers()
        try:
            with shadowed(ddp, "forward", functools.partial(private_api.forward_without_reducer, ddp)):
                yield
        except Exception:
            if trains and not self._all_know_of_failure:
                self._say_farewell()
            raise
        ddp.require_forward_param_sync = trains and ddp.require_backward_grad_sync
        if ddp.require_forward_param_sync:
            with torch.no_grad():
                self._average_gradients()

    def _share_buffers(self) -> None:
        ddp, source = self._ddp, dist.get_global_rank(self._group, 0)
        # Through `.data`, as DDP does it: a graph that is still alive may have saved a buffer.
        buffers = [one.data for name, one in ddp.module.named_buffers() if name not in ddp.parameters_to_ignore]
        _exchange(buffers, MIB, lambda flat: dist.broadcast(flat, source, self._group, async_op=True))

    def _ballot(self, has_failed: bool, flags: list[bool]) -> tuple[torch.Tensor, Any]:
        """One entry for each rank, set if it has failed, then the flags. Every ballot has the same length."""
        failed = [has_failed and rank == dist.get_rank(self._group) for rank in range(self._group.size())]
        padding = [False] * (len(self._parameters) + 1 - len(flags))
        votes = retry_on_oom(lambda: torch.tensor(failed + flags + padding, dtype=torch.int32, device=self._device))
        return votes, retry_on_oom(lambda: dist.all_reduce(votes, group=self._group, async_op=True))

    def _say_farewell(self) -> None:
        """The others meet this vote at their next one. The wait is short: they may be stuck elsewhere."""
        try:
            self._ballot(True, [])[1].wait(_FAREWELL)
        except Exception:
            _abandon(self._group)

    def call_the_roll(self) -> None:
        """Goes before any collective within a step: a rank that has given up comes only to a vote."""
        self._vote([])

    def _vote(self, flags: list[bool]) -> list[int]:
        """Returns how many ranks set each flag."""
        votes, work = self._ballot(False, flags)
        work.wait()
        counts, size = retry_on_oom(votes.tolist), self._group.size()
        if failed := [str(dist.get_global_rank(self._group, rank)) for rank in range(size) if counts[rank]]:
            self._all_know_of_failure = True
            raise OomwiseError(f"rank {', '.join(failed)} could not finish this step: its own error says why")
        return counts[size:]

    def _average_gradients(self) -> None:
        size, parameters = self._group.size(), self._parameters
        ranks_short, *counts = self._vote([not self._has_room(), *(one.grad is not None for one in parameters)])
        used = [one for one, count in zip(parameters, counts, strict=True) if count]
        if any(0 < count < size for count in counts):
            try:
                retry_on_oom(lambda: _fill_missing(used))
            except Exception:
                self._say_farewell()
                raise
            ranks_short = self._vote([not self._has_room()])[0]
        gradients = [one.grad for one in used if one.grad is not None]
        for gradient in gradients:  # before the sum, which could overflow in half precision
            retry_on_oom(functools.partial(gradient.div_, size))
        bucket_bytes = 0 if ranks_short else _BUCKET_BYTES
        _exchange(gradients, bucket_bytes, lambda flat: dist.all_reduce(flat, group=self._group, async_op=True))

    def _has_room(self) -> bool:
        """For a bucket. If one rank has none, all must send their gradients one by one."""
        small_bytes = sum(one.nbytes for one in self._parameters if one.requires_grad and one.nbytes < _BUCKET_BYTES)
        try:
            torch.empty(min(small_bytes, 2 * _BUCKET_BYTES), dtype=torch.uint8, device=self._device)
        except (RuntimeError, MemoryError):
            return False
        return True


def _abandon(group: Any) -> None:
    """Lets the process exit, which is what the other ranks will notice.

    gloo's destructor would wait for the unanswered vote, so a thread keeps the group alive. NCCL needs the abort.
    """
    threading.Thread(target=lambda _: threading.Event().wait(), args=(group,), daemon=True).start()
    with contextlib.suppress(Exception):
        group.abort()


def _fill_missing(parameters: list[torch.nn.Parameter]) -> None:
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


def _exchange(tensors: list[torch.Tensor], bucket_bytes: int, collective: Callable[[torch.Tensor], Any]) -> None:
    """Large tensors go as they are, with no copy. Each small step is repeated if it meets an OOM."""
    works, buckets, filled_bytes = [], dict[object, list[torch.Tensor]](), Counter[object]()

    def send(bucket: list[torch.Tensor]) -> None:
        flat = retry_on_oom(lambda: torch.cat([one.reshape(-1) for one in bucket]))
        retry_on_oom(lambda: collective(flat)).wait()
        retry_on_oom(lambda: _unpack(flat, bucket))

    for tensor in tensors:
        if tensor.is_sparse or tensor.nbytes >= bucket_bytes:
            works.append(retry_on_oom(functools.partial(_send_in_place, tensor, collective)))
            continue
        kind = tensor.dtype, tensor.device
        buckets.setdefault(kind, []).append(tensor)
        filled_bytes[kind] += tensor.nbytes
        if filled_bytes[kind] >= bucket_bytes:
            send(buckets.pop(kind))
            del filled_bytes[kind]
    for bucket in buckets.values():
        send(bucket)
    for work in works:
        work.wait()


def _send_in_place(tensor: torch.Tensor, collective: Callable[[torch.Tensor], Any]) -> Any:
    """A channels-last gradient is contiguous once its dimensions are in the order of their strides."""
    if tensor.is_sparse or tensor.is_contiguous():
        return collective(tensor)
    return collective(tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)))


def _unpack(flat: torch.Tensor, bucket: list[torch.Tensor]) -> None:
    for tensor, values in zip(bucket, flat.split([one.numel() for one in bucket]), strict=True):
        tensor.copy_(values.view(tensor.shape))
