"""What a trial run is told and may reach outside its scratch folder."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

# A tracker that cannot reach its server ends the job, or holds it up for minutes. The Hub and MLflow have adapters.
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "disabled",  # for Trainer's callback; Comet itself reads the next two
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}
# Their sockets serve the names of users and hosts, and NVIDIA's driver.
SYSTEM_SOCKET_FOLDERS = (
    "/run/nscd",
    "/run/nvidia-fabricmanager",
    "/run/nvidia-persistenced",
    "/run/systemd/resolve",
    "/run/systemd/userdb",
    "/var/lib/sss/pipes",
)
SHARED_MEMORY = Path("/dev/shm")


def named_paths(command: list[str], variables: Mapping[str, str]) -> Iterator[Path]:
    """Yields the places that the command is likely to write to: its arguments', the home and the temporary folders."""
    words = [word.rpartition("=")[2] for word in command[1:]]
    for word in (*words, *(variables.get(name, "") for name in ("HOME", "TMPDIR", "HF_HOME", "SCRATCH")), "/var/tmp"):
        if word and (os.path.isabs(word) or os.path.exists(word) or os.path.exists(os.path.dirname(word))):
            yield Path(os.path.realpath(word))
