"""Parses the allocator's settings (`PYTORCH_CUDA_ALLOC_CONF`), and gives the block and segment sizes that follow."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import MIB
from oomwise.evidence.snapshots.schema import RecordedSettings

VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
VARIABLES = (VARIABLE, "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
BLOCK_BYTES = 512
LARGEST_SMALL_BYTES = MIB
SMALL_SEGMENT_BYTES = 2 * MIB

_OWN_SEGMENT_FROM_BYTES = 10 * MIB
_LARGE_SEGMENT_BYTES = 20 * MIB
_BUCKETS = 16
_NO_DIVISIONS = (0,) * _BUCKETS
_OPTION = re.compile(r"(\w+):(\[[^\]]*\]|[^,:\[\]]+)(?:,|\Z)")
_MODELLED = (
    "expandable_segments",
    "max_split_size_mb",
    "roundup_power2_divisions",
    "garbage_collection_threshold",
    "per_process_memory_fraction",
    "max_non_split_rounding_mb",
    "large_segment_size_mb",
    "throw_on_cudamalloc_oom",
)
_NO_EFFECT_ON_BLOCKS = re.compile(r"pinned_\w+|release_lock_on_(cuda|hip)malloc|graph_capture_record_stream_reuse")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Settings:
    expandable: bool = False
    max_split_bytes: int | None = None
    divisions: tuple[int, ...] = _NO_DIVISIONS
    collection_threshold: float | None = None
    fraction: float | None = None
    non_split_rounding_bytes: int = _LARGE_SEGMENT_BYTES
    large_segment_bytes: int = _LARGE_SEGMENT_BYTES
    rejects_without_retry: bool = False

    def block_bytes(self, requested: int) -> int:
        if self.divisions is not _NO_DIVISIONS:
            power = requested.bit_length() - 1
            parts = self.divisions[min(max(power - 20, 0), _BUCKETS - 1)]
            if parts > 1 and requested > BLOCK_BYTES * parts:
                return round_up(requested, (1 << power) // parts)
        return (requested + BLOCK_BYTES - 1) & -BLOCK_BYTES or BLOCK_BYTES

    def segment_bytes(self, block_bytes: int) -> int:
        """Returns what the driver is asked for on a cache miss. An OOM message gives this as "Tried to allocate"."""
        if block_bytes <= LARGEST_SMALL_BYTES:
            return SMALL_SEGMENT_BYTES
        if block_bytes < _OWN_SEGMENT_FROM_BYTES:
            return self.large_segment_bytes
        return round_up(block_bytes, SMALL_SEGMENT_BYTES)

    def page_bytes(self, is_small: bool) -> int:
        return SMALL_SEGMENT_BYTES if is_small else self.large_segment_bytes

    def splits_large(self, block_bytes: int, remainder: int) -> bool:
        """Whether a block in an ordinary large segment is split. All other blocks split off any remainder."""
        return remainder > LARGEST_SMALL_BYTES and (self.max_split_bytes is None or block_bytes < self.max_split_bytes)

    def __str__(self) -> str:
        """Returns the text that parses to these settings, which is empty for the defaults."""
        has_own_rounding = self.non_split_rounding_bytes != self.large_segment_bytes
        values = (
            self.expandable,
            self.max_split_bytes and self.max_split_bytes // MIB,
            _format_divisions(self.divisions),
            self.collection_threshold,
            self.fraction,
            has_own_rounding and self.non_split_rounding_bytes // MIB,
            self.large_segment_bytes != _LARGE_SEGMENT_BYTES and self.large_segment_bytes // MIB,
            self.rejects_without_retry,
        )
        return ",".join(f"{key}:{value}" for key, value in zip(_MODELLED, values, strict=True) if value)


def _format_divisions(divisions: tuple[int, ...]) -> int | str:
    if len(set(divisions)) == 1:
        return divisions[0]
    return f"[{','.join(f'{1 << bucket}:{parts}' for bucket, parts in enumerate(divisions))}]"


def parse_settings(text: str) -> Settings:
    options = _split_options(text)
    large_mib = _mib_option(options, "large_segment_size_mb", _OWN_SEGMENT_FROM_BYTES // MIB + 1)
    large_mib = large_mib or _LARGE_SEGMENT_BYTES // MIB
    max_split_mib = _mib_option(options, "max_split_size_mb", large_mib)
    return Settings(
        expandable=_bool_option(options, "expandable_segments"),
        max_split_bytes=max_split_mib and max_split_mib * MIB,
        divisions=_divisions(options.get("roundup_power2_divisions")),
        collection_threshold=_fraction_option(options, "garbage_collection_threshold", allows_one=False),
        fraction=_fraction_option(options, "per_process_memory_fraction", allows_one=True),
        non_split_rounding_bytes=(_mib_option(options, "max_non_split_rounding_mb", large_mib) or large_mib) * MIB,
        large_segment_bytes=large_mib * MIB,
        rejects_without_retry=_bool_option(options, "throw_on_cudamalloc_oom"),
    )


def settings_from_environment(environment: Mapping[str, str]) -> Settings:
    """Parses the first of `VARIABLES` that is set, as PyTorch does."""
    return parse_settings(next((environment[name] for name in VARIABLES if name in environment), ""))


def settings_in_force(recorded: RecordedSettings | None, is_expandable: bool) -> Settings:
    """Returns a snapshot's settings, without those that depend on the device's size, which it does not record."""
    settings = Settings()
    if recorded is not None:
        with contextlib.suppress(OomwiseError):
            settings = parse_settings(recorded.conf)
        divisions = recorded.divisions if any(recorded.divisions) else _NO_DIVISIONS
        settings = dataclasses.replace(settings, max_split_bytes=recorded.max_split_bytes, divisions=divisions)
    return dataclasses.replace(
        settings, expandable=is_expandable, fraction=None, collection_threshold=None, rejects_without_retry=False
    )


def _split_options(text: str) -> dict[str, str]:
    rest, options = re.sub(r"\A(export)?PYTORCH_\w*ALLOC_CONF=", "", "".join(text.split())), {}
    while rest:
        if not (match := _OPTION.match(rest)):
            raise OomwiseError(f"cannot read the allocator setting {rest[:60]!r}: write key:value,key:value")
        (key, value), rest = match.groups(), rest[match.end() :]
        if key == "backend" and value != "native":
            raise OomwiseError(f"backend:{value} is not modelled: remove it to use PyTorch's native allocator")
        if key not in (*_MODELLED, "backend") and not _NO_EFFECT_ON_BLOCKS.fullmatch(key):
            raise OomwiseError(f"{key} is not an allocator setting: choose from {', '.join(_MODELLED)}")
        options[key] = value
    return options


def _bool_option(options: dict[str, str], key: str) -> bool:
    if (value := options.get(key, "False")) not in ("True", "False"):
        raise OomwiseError(f"{key} cannot be {value}: PyTorch takes exactly True or False")
    return value == "True"


def _digits(text: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else -1


def _mib_option(options: dict[str, str], key: str, least: int) -> int | None:
    if key in options and _digits(options[key]) < least:
        raise OomwiseError(f"{key} cannot be {options[key]}: give a whole number of MiB, {least} or more")
    return int(options[key]) if key in options else None


def _fraction_option(options: dict[str, str], key: str, allows_one: bool) -> float | None:
    if key not in options:
        return None
    with contextlib.suppress(ValueError):
        if 0 < (share := float(options[key])) < 1:
            return share
        if share == 1 and allows_one:
            return None
    raise OomwiseError(f"{key} cannot be {options[key]}: give a number between 0 and 1")


def _power_of_two(text: str, allows_zero: bool = False) -> int:
    number = _digits(text)
    if number < 0 or number.bit_count() not in (1, int(not allows_zero)):
        raise OomwiseError(
            f"roundup_power2_divisions cannot take {text!r}: write powers of two, as in 4 or [256:4,>:1]"
        )
    return number


def _divisions(value: str | None) -> tuple[int, ...]:
    if value is None:
        return _NO_DIVISIONS
    if not value.startswith("["):
        return (_power_of_two(value),) * _BUCKETS
    divisions, next_bucket = list(_NO_DIVISIONS), 0
    for position, entry in enumerate(filter(None, value[1:-1].split(","))):
        boundary_mib, _, count = entry.partition(":")
        parts = _power_of_two(count, allows_zero=True)
        if boundary_mib == ">":
            divisions[next_bucket:] = [parts] * (_BUCKETS - next_bucket)
            continue
        bucket = min(_power_of_two(boundary_mib).bit_length() - 1, _BUCKETS - 1)
        if position == 0:
            divisions[:bucket] = [parts] * bucket
        divisions[bucket], next_bucket = parts, bucket + 1
    return tuple(divisions)
