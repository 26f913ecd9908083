"""Saves what a pass may change, other than gradients, so that the next pass can start from the same state."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from oomwise._base.sizes import MIB
from oomwise._torch import private_api, random_state, tree
from oomwise.cures.guard.work import CannotRetry, Undo

_ABSENT = object()
_ALWAYS_COPIED_BYTES = MIB // 4
_NEVER_COPIED_BYTES = 64 * MIB


class TrackedTensor(NamedTuple):
    """A module's buffer, or, with no module, a tensor of the batch."""

    key: Hashable
    tensor: torch.Tensor
    module: torch.nn.Module | None = None
    name: str = ""

    def describe(self) -> str:
        return f"`{self.name}`" if self.module is None else f"the buffer `{type(self.module).__name__}.{self.name}`"


def buffers_of(modules: list[torch.nn.Module]) -> Iterator[TrackedTensor]:
    for module in modules:
        for name, buffer in private_api.own_buffers(module).items():
            if _is_plain(buffer):
                yield TrackedTensor((id(module), name), buffer, module, name)


def tensors_of_batch(identity: Hashable, batch: Any) -> Iterator[TrackedTensor]:
    fields = list(tree.leaves(batch))
    fields += [one for path, leaf in fields if tree.is_opaque(leaf) for one in tree.leaves(vars(leaf), path)]
    for path, leaf in fields:
        if type(leaf).__name__ == "ndarray" and leaf.flags.writeable:
            with contextlib.suppress(TypeError, ValueError):  # a type or strides that torch does not have
                leaf = torch.from_numpy(leaf)
        if _is_plain(leaf):
            yield TrackedTensor((identity, path), leaf, None, tree.name_of(path))


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


class RollbackPoint:
    """The tensors, the owners' attributes, the random state and whatever `undos` restore, as they are before a pass.

    Small buffers are copied every time, since BatchNorm's writes do not show in their version counters. Large ones
    and the batch are copied to the host until a pass has left them alone, which puts their keys in `read_only`.
    """

    def __init__(
        self,
        tensors: list[TrackedTensor],
        owners: list[Any],
        devices: Iterable[torch.device],
        read_only: set[Hashable],
        undos: Sequence[Undo] = (),
    ) -> None:
        self._read_only, self._undos = read_only, undos
        self._random_state, self.attributes = random_state.read(devices), SavedAttributes(owners)
        self._write_counts = [(one, private_api.write_count(one.tensor)) for one in tensors]
        groups: dict[object, list[TrackedTensor]] = {}
        self._copies: list[tuple[TrackedTensor, torch.Tensor]] = []
        for one in tensors:
            size_bytes = one.tensor.nbytes
            if one.module is not None and size_bytes <= _ALWAYS_COPIED_BYTES:
                groups.setdefault((one.tensor.dtype, one.tensor.device), []).append(one)
            elif one.key not in read_only and size_bytes <= _NEVER_COPIED_BYTES:
                self._copies.append((one, host_copy(one.tensor)))
        with torch.no_grad():
            self._flat_copies = [(group, torch.cat([_flat(one.tensor) for one in group])) for group in groups.values()]

    def _saved(self) -> Iterator[tuple[TrackedTensor, torch.Tensor]]:
        yield from self._copies
        for group, flat in self._flat_copies:
            for one, values in zip(group, flat.split([one.tensor.numel() for one in group]), strict=True):
                yield one, values.view(one.tensor.shape)

    def _written(self) -> list[TrackedTensor]:
        return [one for one, count in self._write_counts if private_api.write_count(one.tensor) != count]

    def update_read_only(self) -> None:
        """Notes which tensors need no copy from now on. Call it after a pass over a whole batch."""
        written = {one.key for one in self._written()}
        self._read_only -= written
        self._read_only |= {one.key for one, copy in self._copies if one.key not in written and _same(one.tensor, copy)}

    def changed_buffer(self) -> str | None:
        for one, saved in self._saved():
            if one.module is not None and not _same(_current_buffer(one), saved):
                return one.describe()
        return next((one.describe() for one in self._written() if one.module is not None), None)

    def restore(self) -> None:
        copied = set()
        for one, saved in self._saved():
            copied.add(one.key)
            if not _same(one.tensor, saved):
                one.tensor.data.copy_(saved)
            if one.module is not None and _current_buffer(one) is not one.tensor:
                setattr(one.module, one.name, one.tensor)
        for one in self._written():
            if one.key not in copied:
                raise CannotRetry(f"the step changes {one.describe()} in place, and no copy of it was kept")
        self.attributes.restore()
        random_state.restore(self._random_state)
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


def _current_buffer(one: TrackedTensor) -> torch.Tensor:
    """Returns the module's buffer of that name now. A cache that it has replaced is ignored, and so not rolled back."""
    assert one.module is not None
    now = private_api.own_buffers(one.module).get(one.name)
    is_cache = now is None or now.shape != one.tensor.shape or not private_api.is_persistent(one.module, one.name)
    return one.tensor if now is None or is_cache else now


class SavedAttributes:
    """The tensors that objects keep in plain attributes, such as an RNN's carried state or a field of the batch."""

    def __init__(self, owners: list[Any]) -> None:
        self._saved = [(owner, dict(vars(owner))) for owner in owners]

    def _replaced(self) -> list[tuple[Any, dict[str, Any], list[str]]]:
        found = []
        for owner, saved in self._saved:
            now = vars(owner)
            names = [name for name in {**saved, **now} if saved.get(name, _ABSENT) is not now.get(name, _ABSENT)]
            if any(_tensors_in(table.get(name)) for name in names for table in (saved, now)):
                found.append((owner, saved, names))
        return found

    def owners_that_changed(self) -> list[Any]:
        return [owner for owner, _, _ in self._replaced()]

    def shapes(self) -> dict[str, object]:
        return {
            f"{type(owner).__name__}.{name}": [tensor.shape for tensor in _tensors_in(vars(owner).get(name))]
            for owner, _, names in self._replaced()
            for name in names
        }

    def restore(self) -> None:
        """Also restores the owners' other attributes, since a cache has its length beside it."""
        for owner, saved, names in self._replaced():
            for name in names:
                if name in saved:
                    vars(owner)[name] = saved[name]
                else:
                    del vars(owner)[name]


def _tensors_in(value: Any) -> list[torch.Tensor]:
    is_small = isinstance(value, torch.Tensor) or (isinstance(value, tuple) and len(value) <= 4)
    return [tensor for _, tensor in tree.tensors(value)] if is_small else []
