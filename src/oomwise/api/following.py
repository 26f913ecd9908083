"""Follows a recording as it grows, for `oomwise explain --follow`."""

import time
from collections.abc import Callable
from pathlib import Path

from oomwise._base.errors import OomwiseError
from oomwise.diagnose.findings import Report
from oomwise.diagnose.recording.attempts import find_attempts
from oomwise.diagnose.recording.live_gauges import Gauge, read_gauges
from oomwise.diagnose.verdicts.recording import explain_attempts
from oomwise.evidence.reader import RecordingReader
from oomwise.evidence.resumes import link_resumes
from oomwise.supervise.liveness import mark_running

_SHORTEST_GAP_S = 0.5
_SHARE_OF_TIME = 0.1
# The folder is created a moment before its first record is written.
_FIRST_RECORD_WAIT_S = 10.0


def follow(folder: Path, show: Callable[[Report, list[Gauge]], object]) -> None:
    """Calls `show` with the latest diagnosis and readings, until no launch is running."""
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() or str(folder) == "-" else "does not exist"
        raise OomwiseError(f"{folder} {problem}, and --follow needs a recording: pass the folder that `run` printed")
    reader, deadline = RecordingReader(folder), time.monotonic() + _FIRST_RECORD_WAIT_S
    while True:
        began = time.monotonic()
        try:
            recording = reader.refresh()
        except OSError:
            return  # the caller reads it once more, and reports the error
        mark_running(recording, trusts_other_nodes=True)
        if any(launch.running for launch in recording.launches.values()):
            link_resumes(recording)
            attempts = find_attempts(recording)
            show(explain_attempts(recording, attempts), read_gauges(attempts[-1]))
        elif any(launch.header for launch in recording.launches.values()) or began > deadline:
            return
        time.sleep(max(_SHORTEST_GAP_S, (time.monotonic() - began) / _SHARE_OF_TIME))
