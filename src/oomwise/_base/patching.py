"""Replaces attributes for a while."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from oomwise._base.code_origin import is_own_file

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]

_ABSENT = object()


def hide_own_frames(error: BaseException) -> None:
    """For an `except` that raises again. The user's traceback reads as on a GPU, and keeps no tensor of ours."""
    frames = error.__traceback__
    while frames is not None and is_own_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    BaseException.with_traceback(error, frames)


def patch(owner: object, name: str, wrap: Wrap, *aliases: object) -> None:
    """`aliases` are other modules that export the function; pickle wants all of them to agree."""
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(wrap(original))
    for namespace in (owner, *aliases):
        setattr(namespace, name, wrapper)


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


class Patches:
    def __init__(self) -> None:
        self.are_on = True
        self._replaced: list[tuple[object, str, object, object]] = []
        self._contexts = contextlib.ExitStack()

    def enter(self, context: contextlib.AbstractContextManager[object]) -> None:
        self._contexts.enter_context(context)

    def set(self, owner: object, name: str, value: object) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, replacement: Function, *aliases: object) -> Function:
        """`replacement` gets the original before the call's own arguments. `aliases` export the same function."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return replacement(original, *args, **kwargs) if self.are_on else original(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        for namespace in (owner, *aliases):
            self.set(namespace, name, wrapper)
        return wrapper

    def undo(self) -> None:
        """A wrapper that someone has wrapped in turn stays, and from now on only passes calls on."""
        self.are_on = False
        self._contexts.close()
        while self._replaced:
            owner, name, original, value = self._replaced.pop()
            if vars(owner).get(name) is value:
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)
