"""Dispatch modes for the passes of a rescue. They reach into the backward pass and its recomputation too."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from oomwise._torch import private_api
from oomwise.cures.guard.work import Unrepeatable

TF32 = "tf32"
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")


class WithoutDropout(private_api.CompilerFriendlyMode):
    """`eval()` would not do: it also hides what couples the rows in training, and misses functional dropout."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.precisions: set[object] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name, rates = _dropout_of(op)
        if name == "aten::bernoulli_":
            return args[0].fill_(1)
        for index, argument in rates:
            if index < len(args):
                args = (*args[:index], 0.0, *args[index + 1 :])
            elif argument in kwargs:
                kwargs[argument] = 0.0
        result = op(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor):
            self.precisions.add(TF32 if _may_use_tf32(name, first) else first.dtype)
        return result


def _may_use_tf32(name: str, result: torch.Tensor) -> bool:
    """cuDNN does by default, and matrix products when they are told to."""
    if not (result.is_cuda and result.dtype is torch.float32):
        return False
    matmul = torch.backends.cuda.matmul
    has_new_switch = hasattr(torch.backends, "fp32_precision")
    return (
        "convolution" in name
        or "cudnn" in name
        or bool(matmul.fp32_precision == TF32 if has_new_switch else matmul.allow_tf32)
    )


@functools.cache
def _dropout_of(op: Any) -> tuple[str, list[tuple[int, str]]]:
    name, arguments = private_api.signature_of(op)
    names = ("p",) if name.endswith("dropout") else _DROPOUT_ARGUMENTS
    return name, [(index, argument) for index, argument in enumerate(arguments) if argument in names]


class Alone(private_api.CompilerFriendlyMode):
    """The other ranks do not repeat a pass, so a collective in one would hang or meet the wrong partner."""

    is_lifted = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in getattr(op, "namespace", "") and not Alone.is_lifted:
            raise Unrepeatable("the loss talks to other ranks, so one rank cannot run it again alone")
        return op(*args, **(kwargs or {}))


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def has_peers() -> bool:
    return has_process_group() and torch.distributed.get_world_size() > 1


def alone() -> contextlib.AbstractContextManager[object]:
    return Alone() if has_peers() else contextlib.nullcontext()  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def with_the_other_ranks() -> Iterator[None]:
    """For a collective that is made exactly once in a step, however many passes there are."""
    earlier, Alone.is_lifted = Alone.is_lifted, True
    try:
        yield
    finally:
        Alone.is_lifted = earlier


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """A compiled graph saves all its activations at once, and draws its dropout where no mode sees it."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        stance: contextlib.AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
        return stance
    return contextlib.nullcontext()
