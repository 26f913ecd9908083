"""Makes a step's calls of `log` happen once, with the whole batch's values, however many passes run."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from oomwise._base.patching import Patches
from oomwise._torch import tree
from oomwise.cures.guard import distributed
from oomwise.cures.guard.work import PassKind
from oomwise.frameworks.common.merging import LEFT_OUT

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
            args = tuple(_without_left_out(one) if type(one) is dict else one for one in args)
            if not any(one is LEFT_OUT for _, one in tree.leaves((args, kwargs))):
                self._methods[name](*args, **kwargs)
            self._calls_made += 1


def _without_left_out(values: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the dict itself if it is whole, since a trainer adds to the one that it is given."""
    kept = {name: value for name, value in values.items() if value is not LEFT_OUT}
    return values if len(kept) == len(values) else kept
