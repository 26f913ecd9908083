"""Notes the module calls of a few steps, so that an autograd node can be traced to the module and line that made it.

Autograd numbers its nodes as it makes them, so a call needs only the first and last number.
"""

import bisect
import math
import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch

from oomwise._base.code_origin import is_user_file
from oomwise._torch import private_api
from oomwise.probe.attributes import type_name
from oomwise.probe.user_frames import format_location

_MOST_CALLS = 100_000
_NEED_WEIGHTS_POSITION = 4


@dataclass(slots=True, eq=False)
class Call:
    module_id: int
    type: str
    parent: "Call | None"
    step: int
    line: tuple[str, int] | None
    is_training: bool
    returns_attention: bool
    first_node: int
    end_node: float = math.inf

    @property
    def location(self) -> str | None:
        return format_location(*self.line) if self.line else None

    def outward(self) -> list["Call"]:
        return [self, *self.parent.outward()] if self.parent else [self]


class CallLog:
    def __init__(self) -> None:
        self.is_on = False
        self.running: Call | None = None
        # The innermost call that an error has left.
        self.failed: Call | None = None
        self._calls: list[Call] = []
        self._step = self._thread = 0

    def follow(self, step: int) -> None:
        """Notes this thread's calls until `is_on` is cleared. It keeps those of the step before too."""
        if step != self._step or self._thread != threading.get_ident():
            is_same_thread = self._thread == threading.get_ident()
            self._calls = [call for call in self._calls if call.step == step - 1 and is_same_thread]
        self.is_on, self.failed, self._step, self._thread = True, None, step, threading.get_ident()

    def enter(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        if self._thread != threading.get_ident() or len(self._calls) >= _MOST_CALLS:
            return None
        callback = private_api.swap_dynamo_callback(None)
        try:
            frame: Any = sys._getframe(2)
            while frame is not None and not is_user_file(frame.f_code.co_filename):
                frame = frame.f_back
            need_weights = [*args[_NEED_WEIGHTS_POSITION:][:1], kwargs.get("need_weights", True)][0]
            self.running = Call(
                id(module),
                type_name(type(module)),
                self.running,
                self._step,
                frame and (frame.f_code.co_filename, frame.f_lineno),
                object.__getattribute__(module, "__dict__").get("training") is not False,
                issubclass(type(module), torch.nn.MultiheadAttention) and need_weights is True,
                private_api.next_node_number(),
            )
            self._calls.append(self.running)
            return self.running
        finally:
            if callback is not None:
                private_api.swap_dynamo_callback(callback)

    def leave(self, call: Call, has_failed: bool) -> None:
        call.end_node, self.running = private_api.next_node_number(), call.parent
        self.failed = (self.failed or call) if has_failed else None

    def maker_of(self, node_number: int) -> Call | None:
        index = bisect.bisect_right(self._calls, node_number, key=lambda call: call.first_node)
        call = self._calls[index - 1] if index else None
        while call is not None and call.end_node <= node_number:
            call = call.parent
        return call


private_api.hide_from_dynamo(CallLog.enter.__code__)
private_api.hide_from_dynamo(CallLog.leave.__code__)
