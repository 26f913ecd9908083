"""The private API of PyTorch that only a rehearsal needs. tests/test_torch_private.py pins it."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from oomwise._base.import_hooks import when_imported
from oomwise._base.patching import Function, Patches
from oomwise._torch import private_api

CUDA_INITIALISER = "_lazy_init"
CUDA_SNAPSHOT_FUNCTIONS = ("_snapshot", "_dump_snapshot", "_record_memory_history")

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the compiler is off, and the guard against it would import it


def schema_of(op: Any) -> Any:
    return op._schema


def is_composite(op: Any) -> bool:
    """Whether it is only other operators in a row, with no kernel of its own."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    keys = ("CPU", "CompositeExplicitAutograd")
    return bool(_C._dispatch_has_kernel(op.name()) and has_kernel(op.name(), _COMPOSITE)) and not any(
        has_kernel(op.name(), key) for key in keys
    )


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def is_in_backward() -> bool:
    return private_api.current_backward_id() != -1


def default_device() -> torch.device | None:
    """As set by `torch.set_default_device` or `with torch.device(...)`."""
    modes = (_C._get_function_stack_at(index) for index in reversed(range(_C._len_torch_function_stack())))
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def wrap_factory(patches: Patches, name: str, replacement: Function) -> None:
    """TorchScript and `with torch.device(...)` both know torch's functions by identity."""
    _device_constructors()  # it keeps its first answer
    builtins = importlib.import_module("torch.jit._builtins")
    operator = builtins._find_builtin(getattr(torch, name))
    wrapper = patches.wrap(torch, name, replacement)
    if operator:
        builtins._register_builtin(wrapper, operator)


def accept_device_numbers(patches: Patches) -> None:
    """`Module.to(0)` parses its arguments in C++, which knows of no GPU for a bare number."""

    def parse(original: Function, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is int:
            args = (f"cuda:{args[0]}", *args[1:])
        if type(kwargs.get("device")) is int:
            kwargs["device"] = f"cuda:{kwargs['device']}"
        return original(*args, **kwargs)

    patches.wrap(_C._nn, "_parse_to", parse)


def turn_compiler_off(patches: Patches) -> None:
    """Compiled code allocates out of a dispatch mode's sight. The compiler is slow to import, so wait for that."""

    def run_eagerly(frames: Any) -> None:
        if patches.are_on:
            patches.set(frames, "_stance", frames.DynamoStance("force_eager"))

    if hasattr(torch.compiler, "set_stance"):
        when_imported("torch._dynamo.eval_frame", run_eagerly)
    else:  # before 2.6, when its import also refused our stand-ins for streams
        patches.enter_context(importlib.import_module("torch._dynamo.config").patch(disable=True))


def autocast_ops(device_type: str) -> set[str]:
    return set(_C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device_type.upper()}"))


def without_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastCPU))


@contextlib.contextmanager
def replacing_kernels() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def iterate_in_process(loader: Any) -> Any:
    return importlib.import_module("torch.utils.data.dataloader")._SingleProcessDataLoaderIter(loader)
