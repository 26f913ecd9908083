"""Keeps a fault in oomwise from reaching the job."""

import signal
import traceback
from types import TracebackType

from oomwise._base.code_origin import CodeOrigin, origin_of
from oomwise._base.errors import say


class FaultBarrier:
    """A part of the probe runs inside `with shield:`. Its first fault turns it off, with one warning."""

    def __init__(self, part: str) -> None:
        self._part = part
        self.is_on = True

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, Exception) and self.absorbs(error)

    def absorbs(self, error: Exception) -> bool:
        if _came_from_signal_handler(error.__traceback__):
            return False
        # Short of memory or stack, the job is about to say so itself, and the part may work again.
        if self.is_on and not isinstance(error, (MemoryError, RecursionError)):
            self.is_on = False
            say(f"warning: stopped {self._part} ({type(error).__name__}: {error}); the job goes on")
        return True


def reraise_if_from_job(error: Exception) -> None:
    """For a block that expects an error of its own, and may have caught a signal handler's."""
    if _came_from_signal_handler(error.__traceback__):
        raise error


def _came_from_signal_handler(frames: TracebackType | None) -> bool:
    """A handler runs wherever the signal finds the job, our code included, and what it raises is the job's."""
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    codes = [frame.f_code for frame, _ in traceback.walk_tb(frames)]
    return any(code in handlers or origin_of(code.co_filename, True) is CodeOrigin.USER for code in codes)
