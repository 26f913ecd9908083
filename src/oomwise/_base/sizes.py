"""Parses and formats sizes in bytes."""

import re

from oomwise._base.errors import OomwiseError

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b)?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Returns the bytes in `16GiB`, `16G` (binary, as in Docker and Slurm), `16GB` (decimal) or a bare number."""
    match = _SIZE.fullmatch(text.strip())
    if match:
        number, prefix, suffix = match.groups()
        base = 1000 if (suffix or "").lower() == "b" else KIB
        size = int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
        if size > 0:
            return size
    raise OomwiseError(f"{text!r} is not a size: write one above zero, such as 16GiB or 500MiB")


def format_mib(size_bytes: int) -> str:
    """Formats a large size in MiB, to show a difference that `format_size` would round away."""
    return f"{size_bytes / MIB:,.0f} MiB" if size_bytes >= 100 * MIB else format_size(size_bytes)


def format_size(size_bytes: float) -> str:
    value, unit = float(size_bytes), "B"
    for larger in ("KiB", "MiB", "GiB", "TiB"):
        if abs(value) < KIB:
            break
        value, unit = value / KIB, larger
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}".removesuffix(".0")
    return f"{digits} {unit}"
