"""Makes a step's calls of `log` happen once, with the whole batch's values, however many passes run."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from oomwise._base.patching import shadowed
from oomwise.cures.guard import modes
from oomwise.cures.guard.work import PassKind

Calls = list[tuple[str, tuple[Any, ...], dict[str, Any]]]


class Logging:
    def __init__(self, owner: object, names: Iterable[str]) -> None:
        self._methods = {name: getattr(owner, name) for name in names if hasattr(owner, name)}
        self._owner = owner
        self._made = 0

    @contextlib.contextmanager
    def one_pass(self, role: PassKind) -> Iterator[Calls]:
        """A pass over the whole batch makes each call at once, unless an earlier pass has.

        With other ranks the calls wait for the end of the step, since logging may be a collective.
        """
        calls: Calls = []

        def recorder(name: str) -> Callable[..., None]:
            def record(*args: Any, **kwargs: Any) -> None:
                calls.append((name, args, kwargs))
                if role is PassKind.WHOLE and not modes.has_peers():
                    self.catch_up(calls)

            return torch.compiler.disable(record) if "torch._dynamo" in sys.modules else record

        with contextlib.ExitStack() as stack:
            for name in self._methods:
                stack.enter_context(shadowed(self._owner, name, recorder(name)))
            yield calls

    def catch_up(self, calls: Calls) -> None:
        for name, args, kwargs in calls[self._made :]:
            self._methods[name](*args, **kwargs)
            self._made += 1
