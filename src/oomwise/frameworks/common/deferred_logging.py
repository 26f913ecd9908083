"""Makes a step's calls of `log` happen once, with the whole batch's values, however many passes run."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from oomwise._base.patching import Patches
from oomwise.cures.guard import distributed
from oomwise.cures.guard.work import PassKind

Calls = list[tuple[str, tuple[Any, ...], dict[str, Any]]]


class DeferredLogging:
    def __init__(self, owner: object, method_names: Iterable[str]) -> None:
        self._methods = {name: getattr(owner, name) for name in method_names if hasattr(owner, name)}
        self._owner = owner
        self._calls_made = 0

    @contextlib.contextmanager
    def recording(self, kind: PassKind) -> Iterator[Calls]:
        """Collects the calls of one pass. A pass over the whole batch also makes them, unless an earlier one has.

        With other ranks, the calls wait for the end of the step, since logging may be a collective.
        """
        calls: Calls = []

        def recorder(name: str) -> Callable[..., None]:
            def record(*args: Any, **kwargs: Any) -> None:
                calls.append((name, args, kwargs))
                if kind is PassKind.WHOLE and not distributed.has_peers():
                    self.flush(calls)

            return torch.compiler.disable(record) if "torch._dynamo" in sys.modules else record

        with Patches() as patches:
            for name in self._methods:
                patches.set(self._owner, name, recorder(name))
            yield calls

    def flush(self, calls: Calls) -> None:
        """Makes those of the step's calls that have not been made yet."""
        for name, args, kwargs in calls[self._calls_made :]:
            self._methods[name](*args, **kwargs)
            self._calls_made += 1
