"""Passes the supervisor's latest forecast to the job through a small file, for `--to-loggers`."""

import contextlib
import json
import os


def _path(folder: str, launch_id: str) -> str:
    return os.path.join(folder, f"{launch_id}.forecast.json")


def publish_forecast(folder: str, launch_id: str, bytes_per_step: float, limit_step: int | None) -> None:
    path = _path(folder, launch_id)
    with contextlib.suppress(OSError):
        with open(f"{path}.new", "w") as file:
            json.dump([bytes_per_step, limit_step], file)
        os.replace(f"{path}.new", path)


def withdraw_forecast(folder: str, launch_id: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(_path(folder, launch_id))


def read_forecast(folder: str, launch_id: str) -> tuple[float, int | None] | None:
    """Returns the growth in bytes per step and the step at which it reaches the limit, or None."""
    with contextlib.suppress(OSError, ValueError), open(_path(folder, launch_id)) as file:
        bytes_per_step, limit_step = json.load(file)
        return bytes_per_step, limit_step
    return None
