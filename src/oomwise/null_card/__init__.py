"""The null card: a library that stands in for CUDA, so that PyTorch's own CUDA code runs with no GPU.

It keeps account of memory and skips every kernel. docs/null-card.md says what it can and cannot show.
"""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import GIB
from oomwise.null_card.build import build_library

MOST_DEVICES = 16  # as in c/card.h


@dataclass(frozen=True, kw_only=True)
class NullCard:
    memory_bytes: int = 24 * GIB
    # The compute capability, as 80 for 8.0. PyTorch chooses kernels and workspaces by it.
    architecture: int = 80
    # How many multiprocessors each device has. Some kernels size their buffers by it.
    processors: int = 108
    devices: int = 1
    # With 1, no request is refused for lack of memory.
    overcommits: int = 0
    # What each process takes on each device that it uses, outside PyTorch's allocator.
    context_bytes: int = 0
    # What is held by processes that NVML does not list, as those of another container.
    hidden_bytes: int = 0
    # What cuDNN's first choice of algorithm asks for. Its second needs nothing.
    workspace_bytes: int = 0
    # How many launches later work finishes, unless the job waits for it.
    lag_launches: int = 0
    # Processes that name the same file share the card. With none, each has a card of its own.
    account: Path | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.devices <= MOST_DEVICES:
            raise OomwiseError(f"the null card has 1 to {MOST_DEVICES} devices, not {self.devices}")

    def environment(self) -> dict[str, str]:
        """Returns the variables that put a new process on this card. The library is built if it is not cached."""
        library = build_library()
        settings = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        return {f"OOMWISE_NULL_{name.upper()}": str(value) for name, value in settings.items()} | {
            "LD_PRELOAD": _before(
                "LD_PRELOAD", library.name if re.search("[ :]", str(library)) else library
            ),  # it splits there
            "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", library.parent),
            "TRITON_LIBCUDA_PATH": str(library.parent),
        }


def _before(variable: str, first: object) -> str:
    return os.pathsep.join(filter(None, (str(first), os.environ.get(variable))))
