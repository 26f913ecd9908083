"""Puts back on its device a tensor that an object has replaced with one from a checkpoint, read to the host."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomwise._torch import tree

_DEEPEST = 3


@contextlib.contextmanager
def keeping_devices(attributes: Callable[[], object]) -> Iterator[None]:
    """Moves each tensor in `attributes()` that went from a device to the host during the block.

    Reading to the device at once would cost a second copy there, for an object that only copies the values.
    """
    devices = {path: tensor.device for path, tensor in _tensors(attributes()) if not (tensor.is_cpu or tensor.is_meta)}
    yield
    for path, tensor in _tensors(attributes()) if devices else ():
        if tensor.is_cpu and path in devices:
            tensor.data = tensor.data.to(devices[path])


def _tensors(node: object, path: tree.Path = ()) -> Iterator[tuple[tree.Path, torch.Tensor]]:
    """Looks only a few containers deep, since an object's attributes can refer to each other."""
    if isinstance(node, torch.Tensor):
        yield path, node
    elif len(path) < _DEEPEST and isinstance(node, (dict, list, tuple)):
        for key, value in tree.children(node) or ():
            yield from _tensors(value, (*path, key))


def load_state(target: Any, state: object) -> None:
    """Calls `load_state_dict` on an object that is neither a model nor an optimizer."""
    with keeping_devices(lambda: getattr(target, "__dict__", None) if tree.tensors(state) else None):
        target.load_state_dict(state)
