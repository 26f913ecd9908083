"""Keeps a bug in oomwise from ending the job."""

import signal
import traceback
from types import TracebackType

from oomwise._base.code_origin import CodeOrigin, origin_of
from oomwise._base.errors import say


class FaultBarrier:
    """Swallows errors in its `with` block. The first one prints a warning and clears `is_on`, which callers check."""

    def __init__(self, part: str) -> None:
        self._part = part
        self.is_on = True

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, Exception) and self.absorbs(error)

    def absorbs(self, error: Exception) -> bool:
        """Handles an error, and returns whether to swallow it. The job's own errors are never swallowed."""
        if _came_from_signal_handler(error.__traceback__):
            return False
        # Running out of memory or stack is no bug of ours: the job is about to report it, and the part may work again.
        if self.is_on and not isinstance(error, (MemoryError, RecursionError)):
            self.is_on, cause = False, f"{type(error).__name__}: {error}"
            say(f"warning: stopped {self._part} after an internal error ({cause}); the job goes on")
        return True


def reraise_if_from_job(error: Exception) -> None:
    """Raises `error` again if the job's code raised it. For an `except` that may catch a signal handler's error."""
    if _came_from_signal_handler(error.__traceback__):
        raise error


def _came_from_signal_handler(frames: TracebackType | None) -> bool:
    """Returns whether the traceback passes through a signal handler or the user's code, which can interrupt ours."""
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    codes = [frame.f_code for frame, _ in traceback.walk_tb(frames)]
    return any(code in handlers or origin_of(code.co_filename, True) is CodeOrigin.USER for code in codes)
