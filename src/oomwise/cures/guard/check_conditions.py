"""Runs the separability check's passes in float32 and without dropout, and notes what they cannot vouch for."""

import contextlib
import functools
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from oomwise._base.patching import Function, Patches
from oomwise._torch import private_api, random_state

_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")
_SELECTIONS = ("aten::topk", "aten::sort", "aten::kthvalue", "aten::median")
_16_BITS = (torch.float16, torch.bfloat16)
_NOISE = "the step draws random numbers other than dropout's, which each part would draw anew"
GRADIENT_HOOK = "a hook on a gradient would see each part's, and not the batch's"


class CheckConditions(private_api.CompilerFriendlyMode):
    """`eval()` would miss functional dropout, and hide what makes the rows depend on each other in training."""

    def __init__(self, in_float32: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._in_float32 = in_float32
        self.objection: str | None = None
        self.result_shapes: set[tuple[str, tuple[int, ...]]] = set()
        self.selection_sizes: set[int] = set()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = _other_random_state()
        with Patches() as patches, self:
            patches.wrap(torch.Tensor, "register_hook", self._note_hook)
            for name in filter(vars(node := torch.autograd.function.BackwardCFunction).get, ("apply", "apply_boxed")):
                patches.wrap(node, name, self._note_function)
            _turn_tf32_off(patches)
            yield
        if _other_random_state() != before:
            self.objection = _NOISE

    def _note_hook(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self.objection = GRADIENT_HOOK
        return original(*args, **kwargs)

    def _note_function(self, original: Function, node: Any, *args: Any) -> Any:
        function = private_api.function_of(node)
        if function.__module__ == "torch.nn.modules._functions":  # a module's backward hook
            self.objection = GRADIENT_HOOK
        elif function.__module__ != "torch.utils.checkpoint":
            self.objection = f"{function.__name__} has a backward of its own, which may treat a part differently"
        return original(node, *args)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name, rates = _dropout_of(op)
        if name == "aten::bernoulli_" and args[0].numel() > 1:
            return args[0].fill_(1)
        if not rates and torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            self.objection = _NOISE
        if self._in_float32 and kwargs.get("dtype") in _16_BITS:  # as autocast asks for
            kwargs["dtype"] = torch.float32
        for index, argument in rates:
            if index < len(args):
                args = (*args[:index], 0.0, *args[index + 1 :])
            elif argument in kwargs:
                kwargs[argument] = 0.0
        if name in _SELECTIONS and args[0].dim():
            given = dict(zip(private_api.signature_of(op)[1], args, strict=False)) | kwargs
            is_flat = "dim" not in private_api.signature_of(op)[1]
            self.selection_sizes.add(args[0].numel() if is_flat else args[0].shape[given.get("dim", -1)])
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not result.is_nested:
            self.result_shapes.add((name, tuple(result.shape)))
        return result


def _other_random_state() -> bytes:
    """Returns Python's and NumPy's. Some of torch's kernels draw even when their dropout is 0."""
    return pickle.dumps([state for name, state in random_state.read().items() if name != "torch"])


def _turn_tf32_off(patches: Patches) -> None:
    backends: Any = torch.backends
    switches: list[tuple[object, str, object]] = [
        (backends.cuda.matmul, "allow_tf32", False),
        (backends.cudnn, "allow_tf32", False),
    ]
    if hasattr(backends, "fp32_precision"):  # since 2.9
        owners = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
        switches = [(owner, "fp32_precision", "ieee") for owner in owners]
    for owner, name, value in switches if private_api.has_started_cuda() else ():
        patches.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


@functools.cache
def _dropout_of(op: Any) -> tuple[str, list[tuple[int, str]]]:
    """Returns the operator's name, and the positions and names of its dropout rates."""
    name, arguments = private_api.signature_of(op)
    names = ("p",) if name.endswith("dropout") else _DROPOUT_ARGUMENTS
    return name, [(index, argument) for index, argument in enumerate(arguments) if argument in names]
