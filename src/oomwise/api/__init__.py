"""The public functions."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import parse_size
from oomwise.api.diagnosis import diagnose_path, diagnose_paths
from oomwise.diagnose.findings import Report

if TYPE_CHECKING:
    from oomwise.api.watching import Watch


def explain(source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None) -> Report:
    """Diagnoses a recording's folder, a CUDA snapshot, `-`, or a log, a list of logs or a folder of them.

    The default is the latest recording under `.oomwise/`.
    """
    if source is None or isinstance(source, str | bytes | os.PathLike):
        return diagnose_path(None if source is None else os.fspath(source)).report
    return diagnose_paths([os.fspath(path) for path in source]).report


def watch(out: str | os.PathLike[str] | None = None, *, trace: bool = False, to_loggers: bool = False) -> "Watch":
    """Records the code in a `with` block, as `oomwise run` records a script."""
    from oomwise.api.watching import Watch

    return Watch(None if out is None else Path(out), trace, to_loggers)


@contextlib.contextmanager
def simulated_gpu(capacity: str | int) -> Iterator[None]:
    """Makes this thread compute on the CPU inside the block, and run out of memory as a GPU of that size would.

    Read its memory through `torch.cuda` as usual: `memory_allocated()`, `max_memory_reserved()` and so on.
    """
    capacity_bytes = parse_size(str(capacity))
    try:
        import torch  # noqa: F401  first, for the same reason as in `oomwise.__getattr__`

        from oomwise.simulate.simulation import simulating
    except ModuleNotFoundError as error:
        raise OomwiseError(f"simulated_gpu() needs {error.name}: install it in this environment") from error
    with simulating(capacity_bytes):
        yield
