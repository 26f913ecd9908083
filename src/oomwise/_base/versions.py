"""The oldest library that each part supports. With an older one, that part alone stays off."""

import re
import sys

from oomwise._base.errors import OomwiseError

PROBE, SIMULATION, FIT, PROTECTION = "watching inside the job", "the simulated GPU", "`fit`", "protection"
_OLDEST = {
    (PROBE, "torch"): (2, 3),
    (SIMULATION, "torch"): (2, 4),
    (FIT, "torch"): (2, 7),
    (PROTECTION, "transformers"): (4, 46),
    (PROTECTION, "lightning"): (2, 4),
    (PROTECTION, "pytorch_lightning"): (2, 4),
}


def require_version(part: str, library: str = "torch") -> None:
    """The library must be imported already."""
    major, minor = _OLDEST[part, library]
    found = str(getattr(sys.modules.get(library), "__version__", ""))
    numbers = re.match(r"(\d+)\.(\d+)", found)
    if numbers and tuple(map(int, numbers.groups())) < (major, minor):
        raise OomwiseError(f"{part} needs {library} {major}.{minor} or later, and this is {found}: upgrade it")
