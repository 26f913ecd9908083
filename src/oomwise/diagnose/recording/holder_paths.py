"""Reads a holder's path as a recording has it, such as `main(): saved['model']`."""

_AFTER_FUNCTION = "(): "


def expression_of(path: str) -> str:
    """Returns the holder as the code beside it would write it: `saved['model']`."""
    return path.rpartition(_AFTER_FUNCTION)[2]


def function_of(path: str) -> str | None:
    """Returns the function whose variable it is, without its class, or None for a global."""
    return path.rpartition(_AFTER_FUNCTION)[0].rpartition(" ")[2].rpartition(".")[2] or None


def names_in(path: str) -> list[str]:
    """Returns the names on the way to a holder, innermost first: `blocks` and `net` for `main(): net.blocks[*]`."""
    return [piece.partition("[")[0] for piece in reversed(expression_of(path).split("."))]


def is_part_of(inner: str, outer: str) -> bool:
    return len(inner) > len(outer) and inner.startswith(outer) and inner[len(outer)] in ".[ ("


def overlap(one: str, other: str) -> bool:
    """Whether two holders are the same, or one is inside the other."""
    return one == other or is_part_of(one, other) or is_part_of(other, one)
