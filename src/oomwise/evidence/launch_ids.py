"""Where launches are recorded, and how their ids begin. It is quick to import, since the job waits for it."""

import time
from pathlib import Path

DEFAULT_ROOT = Path(".oomwise")


def launch_id_at(unix_time: float) -> str:
    """Returns the timestamp that starts a launch id, and makes ids sort by time."""
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(unix_time))}.{int(unix_time % 1 * 10**6):06d}"
