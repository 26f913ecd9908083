"""Saves what a pass may change, so that the next one starts from the same place."""

import contextlib
import random
import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from oomwise._base.sizes import MIB
from oomwise._torch import private_api, tree
from oomwise.cures.guard.attributes import Attributes
from oomwise.cures.guard.work import Undo, Unrepeatable

_ALWAYS_COPIED_BYTES = MIB // 4
_NEVER_COPIED_BYTES = 64 * MIB


class Watched(NamedTuple):
    """A buffer, or a tensor of the batch, which has no module."""

    key: Hashable
    tensor: torch.Tensor
    module: torch.nn.Module | None = None
    name: str = ""

    def describe(self) -> str:
        return self.name if self.module is None else f"the buffer {type(self.module).__name__}.{self.name}"


def watch_buffers(modules: list[torch.nn.Module]) -> Iterator[Watched]:
    for module in modules:
        for name, buffer in private_api.own_buffers(module).items():
            if _is_plain(buffer):
                yield Watched((id(module), name), buffer, module, name)


def watch_batch(identity: Hashable, batch: Any) -> Iterator[Watched]:
    fields = list(tree.leaves(batch))
    fields += [one for path, leaf in fields if tree.is_opaque(leaf) for one in tree.leaves(vars(leaf), path)]
    for path, leaf in fields:
        if type(leaf).__name__ == "ndarray" and leaf.flags.writeable:
            with contextlib.suppress(TypeError, ValueError):  # a type or strides that torch does not have
                leaf = torch.from_numpy(leaf)
        if _is_plain(leaf):
            yield Watched((identity, path), leaf, None, tree.name_of(path))


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def save_random_state(devices: set[torch.device]) -> Undo:
    numpy_random = sys.modules.get("numpy.random")
    of_python, of_numpy, of_torch = random.getstate(), numpy_random and numpy_random.get_state(), torch.get_rng_state()
    backends = {device: getattr(torch, device.type, None) for device in devices if device.type != "cpu"}
    of_devices = [(one, device, one.get_rng_state(device)) for device, one in backends.items() if one is not None]

    def undo() -> None:
        random.setstate(of_python)
        if numpy_random:
            numpy_random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
        for backend, device, state in of_devices:
            backend.set_rng_state(state, device)

    return undo


class Moment:
    """Small buffers are copied every time, since BatchNorm's writes leave no trace.

    Large ones, and the batch, are copied to the host until a pass has left them unchanged: those are `steady`.
    """

    def __init__(
        self, watched: list[Watched], steady: set[Hashable], undos: list[Undo], attributes: Attributes
    ) -> None:
        self._steady, self._undos, self.attributes = steady, undos, attributes
        self._write_counts = [(one, private_api.write_count(one.tensor)) for one in watched]
        groups: dict[object, list[Watched]] = {}
        self._copies: list[tuple[Watched, torch.Tensor]] = []
        for one in watched:
            size_bytes = one.tensor.nbytes
            if one.module is not None and size_bytes <= _ALWAYS_COPIED_BYTES:
                groups.setdefault((one.tensor.dtype, one.tensor.device), []).append(one)
            elif one.key not in steady and size_bytes <= _NEVER_COPIED_BYTES:
                self._copies.append((one, host_copy(one.tensor)))
        with torch.no_grad():
            self._joined = [(group, torch.cat([_flat(one.tensor) for one in group])) for group in groups.values()]

    def _saved(self) -> Iterator[tuple[Watched, torch.Tensor]]:
        yield from self._copies
        for group, joined in self._joined:
            for one, values in zip(group, joined.split([one.tensor.numel() for one in group]), strict=True):
                yield one, values.view(one.tensor.shape)

    def _written(self) -> list[Watched]:
        return [one for one, count in self._write_counts if private_api.write_count(one.tensor) != count]

    def learn_what_is_steady(self) -> None:
        """Call after a whole pass."""
        written = {one.key for one in self._written()}
        self._steady -= written
        self._steady.update(one.key for one, copy in self._copies if one.key not in written and _same(one.tensor, copy))

    def changed_buffer(self) -> str | None:
        for one, saved in self._saved():
            if one.module is not None and not _same(_in_its_place(one), saved):
                return one.describe()
        return next((one.describe() for one in self._written() if one.module is not None), None)

    def restore(self) -> None:
        copied = set()
        for one, saved in self._saved():
            copied.add(one.key)
            if not _same(one.tensor, saved):
                one.tensor.data.copy_(saved)
            if one.module is not None and _in_its_place(one) is not one.tensor:
                setattr(one.module, one.name, one.tensor)
        for one in self._written():
            if one.key not in copied:
                raise Unrepeatable(f"the step changes {one.describe()} in place, and no copy of it was kept")
        self.attributes.restore()
        for undo in self._undos:
            undo()
        torch.clear_autocast_cache()  # a cast that was made without gradients must not serve a pass with them


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    source = tensor.detach()
    moved = source.cpu()
    return source.clone() if moved is source else moved


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


def _same(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    here = tensor.detach().cpu() if saved.is_cpu else tensor.detach()
    return here.shape == saved.shape and (torch.equal(here, saved) or bool(here.isclose(saved, 0, 0, True).all()))


def _in_its_place(one: Watched) -> torch.Tensor:
    """What the module now calls by that name. A cache that was replaced stays so: other attributes go with it."""
    assert one.module is not None
    now = private_api.own_buffers(one.module).get(one.name)
    is_cache = now is None or now.shape != one.tensor.shape or not private_api.is_persistent(one.module, one.name)
    return one.tensor if now is None or is_cache else now
