"""Notices a model in eval mode that builds a graph which no backward pass ever uses."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from oomwise._torch import private_api
from oomwise.evidence.records import GradPass
from oomwise.probe.attributes import function_name
from oomwise.probe.tensors import read
from oomwise.probe.user_frames import user_frame, user_location

_MOST_SITES = 64
_PASSES_FOLLOWED = 8


@dataclass
class _CallSite:
    record: GradPass
    passes: int = 0
    reached_by_backward: bool = False

    def mark(self, _: object) -> None:
        self.reached_by_backward = True


private_api.hide_from_dynamo(_CallSite.mark.__code__)


class GradPasses:
    """Some jobs train in eval mode, or take gradients of inputs. Only the graph itself can tell them apart."""

    def __init__(self, write: Callable[[object], None]) -> None:
        self._write = write
        self._sites: dict[tuple[str, str | None], _CallSite] = {}
        self._current: _CallSite | None = None

    def looks_like_evaluation(self, model: str, step: int, index: int) -> bool:
        location = user_location()
        site = self._sites.get((model, location))
        if site is None:
            if len(self._sites) >= _MOST_SITES:
                return True
            frame = user_frame()
            record = GradPass(step, index, model, location, function_name(frame.f_code) if frame else None)
            site = self._sites[model, location] = _CallSite(record)
            self._write(record)
        site.passes += 1
        self._current = site if site.passes <= _PASSES_FOLLOWED else None
        return not site.reached_by_backward

    def follow(self, outputs: Iterable[Any]) -> None:
        site, self._current = self._current, None
        if site is None or site.reached_by_backward:
            return
        nodes = [node for output in outputs if (node := read(output, "grad_fn")) is not None]
        for node in nodes:
            node.register_prehook(site.mark)
        if not nodes:  # the model turns gradients off itself
            self._withdraw(site)

    def settle(self) -> None:
        for site in self._sites.values():
            if site.reached_by_backward:
                self._withdraw(site)

    def _withdraw(self, site: _CallSite) -> None:
        if not site.record.used:
            site.record = dataclasses.replace(site.record, used=True)
            self._write(site.record)
