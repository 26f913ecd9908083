"""Reads a recording as it grows."""

import time
from collections.abc import Callable
from pathlib import Path

from oomwise._base.errors import OomwiseError
from oomwise.diagnose.findings import Report
from oomwise.diagnose.recording.attempts import find_attempts
from oomwise.diagnose.recording.explain import explain_attempts
from oomwise.diagnose.recording.live_gauges import Gauge, read_gauges
from oomwise.evidence.lineage import link_resumes
from oomwise.evidence.reader import RecordingReader
from oomwise.supervise.liveness import mark_running

_SHORTEST_GAP_S = 0.5
_SHARE_OF_TIME = 0.1
# The folder comes a moment before its first record.
_PATIENCE_S = 10.0


def follow(folder: Path, show: Callable[[Report, list[Gauge]], object]) -> None:
    """Returns when no launch is running any more."""
    if not folder.is_dir():
        problem = "is no folder" if folder.exists() or str(folder) == "-" else "does not exist"
        raise OomwiseError(f"{folder} {problem}, and --follow needs a recording: pass the folder that `run` printed")
    reader, first_look = RecordingReader(folder), time.monotonic()
    while True:
        began = time.monotonic()
        try:
            recording = reader.refresh()
        except OSError:
            return  # the final reading says what is wrong
        mark_running(recording, trusts_other_nodes=True)
        if any(launch.running for launch in recording.launches.values()):
            link_resumes(recording)
            attempts = find_attempts(recording)
            show(explain_attempts(recording, attempts), read_gauges(attempts[-1]))
        elif any(launch.header for launch in recording.launches.values()) or began - first_look > _PATIENCE_S:
            return
        time.sleep(max(_SHORTEST_GAP_S, (time.monotonic() - began) / _SHARE_OF_TIME))
