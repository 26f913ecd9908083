"""The sizes that describe a failed allocation, whether they come from a log, a snapshot or a recording."""

from dataclasses import dataclass

_JSON_KEYS = ("requested", "capacity", "free", "allocated", "reserved", "other_processes")


@dataclass(kw_only=True)
class OomFigures:
    """All in bytes, and None if unknown. `allowed` is the cap set by a per-process memory fraction.

    `graph_pools` is the part of `reserved` that holds no tensor, but that CUDA graphs keep to work in.
    """

    requested: int | None = None
    capacity: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    other_processes: int | None = None
    allowed: int | None = None
    graph_pools: int | None = None

    def to_dict(self) -> dict[str, int | None]:
        return {key: getattr(self, key) for key in _JSON_KEYS}
