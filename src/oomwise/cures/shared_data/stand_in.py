"""Stands in for a dataset's list inside its workers, and behaves as the list would even if they change it."""

import pickle
from collections.abc import Callable
from typing import Any

from oomwise.cures.shared_data.packing import Encoder, Pack


class StandIn:
    """A record that is changed stays changed. Anything but a plain read goes to the real list, from then on."""

    def __init__(self, pack: Pack, original: list[Any] | None) -> None:
        self._pack, self._original = pack, original
        self._lent: dict[int, Any] = {}
        self._changed: dict[int, Any] = {}
        self._encoder = Encoder()
        self.has_given_way = False

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (self._pack, None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    @property
    def is_untouched(self) -> bool:
        return not (self._changed or self.has_given_way)

    def __len__(self) -> int:
        return len(self._give_way()) if self.has_given_way else self._pack.count

    def __getitem__(self, index: Any) -> Any:
        count = self._pack.count
        if self.has_given_way or not (hasattr(index, "__index__") and -count <= index < count):
            return self._give_way()[index]
        index = int(index) % count
        if index in self._changed:
            return self._changed[index]
        if index not in self._lent:
            self._lent[index] = pickle.loads(self._pack.raw(index))
        return self._lent[index]

    def take_back(self) -> None:
        """Call between batches."""
        for index, record in self._lent.items():
            stored, now = bytes(self._pack.raw(index)), self._encoded(record)
            # Equal records can pickle differently, by which of their strings are one object.
            if now != stored and now != self._encoded(pickle.loads(stored)):
                self._changed[index] = record
        self._lent.clear()

    def _encoded(self, record: object) -> bytes | None:
        try:
            self._encoder.append(record)
        except Exception:
            self._encoder = Encoder()
            return None
        return self._encoder.take()

    def _give_way(self) -> list[Any]:
        if self._original is None:
            self._original = [pickle.loads(self._pack.raw(index)) for index in range(self._pack.count)]
        for index, record in (self._changed | self._lent).items():
            self._original[index] = record
        self._changed, self._lent, self.has_given_way = {}, {}, True
        return self._original

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(list, name):
            raise AttributeError(name)
        return getattr(self._give_way(), name)


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self._give_way(), name)(*args)


for _name in ("setitem", "delitem", "iter", "reversed", "contains", "add", "iadd", "mul", "imul", "rmul", "eq", "repr"):
    setattr(StandIn, f"__{_name}__", _passed_on(f"__{_name}__"))


class Collate:
    """A loader's `collate_fn` marks the end of each batch."""

    def __init__(self, collate: Callable[[Any], Any], stand_ins: list[StandIn]) -> None:
        self._collate, self._stand_ins = collate, stand_ins

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        for stand_in in self._stand_ins:
            stand_in.take_back()
        return batch
