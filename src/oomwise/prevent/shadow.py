"""Puts another value in the place of one object's attribute for a while."""

import contextlib
from collections.abc import Iterator

_ABSENT = object()


@contextlib.contextmanager
def shadowed(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    earlier = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if earlier is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = earlier
