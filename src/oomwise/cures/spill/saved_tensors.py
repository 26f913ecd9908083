"""Keeps track of the storages that autograd has saved, so that those which nothing else holds can be spilled."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from oomwise._base.sizes import MIB
from oomwise._torch import private_api
from oomwise.cures.spill import transfer
from oomwise.probe import accelerators

# The allocator packs smaller tensors together, so to move one of them would seldom make room.
SMALLEST_SPILLED_BYTES = MIB // 2
_NOTE = "_oomwise_saved"


class SavedStorage:
    """One storage, however many views of it were saved. It lives as long as they do."""

    def __init__(self, number: int, storage: torch.UntypedStorage) -> None:
        self.number, self.size_bytes, self.device = number, storage.nbytes(), accelerators.device_of(storage)
        self.spilled: transfer.Spilled | None = None
        self.streams: set[Any] = set()
        self.has_come_back = False
        self.arrival: Any = None
        self._views: list[weakref.ref[torch.Tensor]] = []

    def add(self, view: torch.Tensor) -> None:
        self._views.append(weakref.ref(view))
        self.streams |= {transfer.current_stream(view.untyped_storage().device)} - {None}

    def remove(self, view: torch.Tensor) -> None:
        self._views = [one for one in self._views if one() is not view]

    @property
    def views(self) -> list[torch.Tensor]:
        return [view for reference in self._views if (view := reference()) is not None]


class _Original(NamedTuple):
    """A weight, or another leaf that is saved as the object that it is."""

    tensor: torch.Tensor
    version: int


class _Input:
    """A tensor that operators have saved as their input. Autograd would keep the object itself, and not a view."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.attributes = vars(tensor)
        self.views: list[weakref.ref[torch.Tensor]] = []


class _Note(NamedTuple):
    version: int
    storage: SavedStorage | None
    origin: _Input | None


class SavedTensors:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._on_device = weakref.WeakValueDictionary[int, SavedStorage]()  # by the storage's key
        self._on_host = weakref.WeakValueDictionary[int, SavedStorage]()  # by number
        self._inputs = weakref.WeakValueDictionary[int, _Input]()  # by the id of their attributes

    def pack(self, tensor: torch.Tensor) -> object:
        version = private_api.write_count(tensor)
        if tensor.grad_fn is None and (tensor.requires_grad or vars(tensor) or type(tensor) is not torch.Tensor):
            return _Original(tensor, version)
        # It shares the version counter, and no cycle leads through it back to the node.
        view, saved = tensor.detach(), None
        if transfer.is_plain(view) and (storage := view.untyped_storage()).nbytes() >= SMALLEST_SPILLED_BYTES:
            saved = self._on_device.get(key := private_api.storage_key(storage))
            if saved is None and accelerators.device_of(storage) not in ("cpu", "meta"):
                saved = self._on_device[key] = SavedStorage(next(self._numbers), storage)
            if saved is not None:
                saved.add(view)
        origin = None
        # An output has the node that is being made.
        if tensor.grad_fn is None or private_api.node_number(tensor.grad_fn) < private_api.next_node_number() - 1:
            origin = self._inputs.setdefault(id(vars(tensor)), _Input(tensor))
            origin.views.append(weakref.ref(view))
        vars(view)[_NOTE] = _Note(version, saved, origin)
        return view

    def data_assigned(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """Lets the backward pass see the new data of a saved input, as binary networks count on."""
        origin = self._inputs.get(id(vars(tensor)))
        for view in (view for reference in (origin.views if origin else ()) if (view := reference()) is not None):
            if (note := vars(view)[_NOTE]).storage:
                note.storage.remove(view)
            view.data, vars(view)[_NOTE] = data, note._replace(storage=None)

    def _idle(self, device: str | None) -> Iterator[tuple[int, SavedStorage]]:
        """Yields the oldest first, since the backward pass needs those last."""
        for key, saved in sorted(self._on_device.items(), key=lambda entry: entry[1].number):
            if device in (None, saved.device) and (views := saved.views) and transfer.has_no_other_user(views):
                yield key, saved

    def spill(self, device: str | None, is_async: bool) -> Iterator[int]:
        """Spills one more storage each time that it is advanced, and yields its size."""
        for key, saved in self._idle(device):
            saved.spilled = transfer.Spilled(saved.views, saved.streams, is_async)
            self._on_host[saved.number] = self._on_device.pop(key)
            yield saved.size_bytes

    def bring_back(self, saved: SavedStorage) -> None:
        if saved.spilled is not None and (views := saved.views):
            saved.arrival, saved.spilled, saved.has_come_back = saved.spilled.bring_back(views), None, True
            self._on_device[private_api.storage_key_of(views[0])] = self._on_host.pop(saved.number)

    def next_needed(self, now: SavedStorage) -> SavedStorage | None:
        return self._on_host.get(max((number for number in self._on_host if number < now.number), default=-1))

    @property
    def has_spilled(self) -> bool:
        return bool(self._on_host)


def as_saved(packed: object, unpacked: torch.Tensor) -> torch.Tensor:
    """Returns the object that was saved, or one with its attributes."""
    if isinstance(packed, _Original):
        return packed.tensor
    if isinstance(packed, torch.Tensor) and (note := vars(packed).get(_NOTE)) and note.origin:
        vars(unpacked).update(note.origin.attributes)
    return unpacked


def open_packed(packed: Any) -> tuple[torch.Tensor, SavedStorage | None]:
    """Makes the check of the version that autograd leaves out under hooks."""
    tensor, version, saved = (*packed, None) if isinstance(packed, _Original) else (packed, *vars(packed)[_NOTE][:2])
    if (now := private_api.write_count(tensor)) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{tensor.type()} {list(tensor.shape)}] is at version {now}; expected version {version} instead."
        )
    return tensor, saved
