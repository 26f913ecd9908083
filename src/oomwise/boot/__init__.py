"""Starts the probe in each Python process once that process imports torch. Standard library only."""

import importlib
import os

from oomwise.boot.imports import expect, when_imported
from oomwise.boot.versions import PROBE, require_version

FOLDER_VARIABLE = "OOMWISE_RECORDING"
LAUNCH_VARIABLE = "OOMWISE_LAUNCH"
TRACE_VARIABLE = "OOMWISE_TRACE"
SIMULATE_VARIABLE = "OOMWISE_SIMULATED_BYTES"
FIT_VARIABLE = "OOMWISE_FIT"
PROTECT_VARIABLE = "OOMWISE_PROTECT"
LOGGERS_VARIABLE = "OOMWISE_TO_LOGGERS"

# Each framework's module that we patch, and the integration that does it.
FRAMEWORKS = {
    "deepspeed.runtime.engine": "deepspeed",
    "optuna.study.study": "optuna",
    "safetensors.torch": "safetensors",
    "torch.distributed.elastic.multiprocessing.errors": "torchrun",
    "torch.multiprocessing.spawn": "spawn",
    "transformers.trainer_callback": "transformers",
}
# The same for each module whose `Trainer` can be protected.
PROTECTED = {
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "transformers.trainer": "hugging_face",
}

_SITE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def python_path() -> str:
    inherited = os.environ.get("PYTHONPATH")
    return _SITE_FOLDER + os.pathsep + inherited if inherited else _SITE_FOLDER


def job_variables(folder: str, launch_id: str, trace: bool) -> dict[str, str]:
    """The environment variables that make a Python process, and all that it starts, record into `folder`."""
    return {
        "PYTHONPATH": python_path(),
        FOLDER_VARIABLE: folder,
        LAUNCH_VARIABLE: launch_id,
        TRACE_VARIABLE: "1" if trace else "",
    }


def arm() -> None:
    """Wait for the job to import torch: scripts set CUDA variables at their top, so it must not be sooner."""
    folder, launch_id = os.environ.get(FOLDER_VARIABLE), os.environ.get(LAUNCH_VARIABLE)
    options = bool(os.environ.get(TRACE_VARIABLE)), bool(os.environ.get(LOGGERS_VARIABLE))
    if plan := os.environ.get(FIT_VARIABLE):
        importlib.import_module("oomwise.rehearse.start").arm(plan)
    elif folder and launch_id:
        capacity, protects = os.environ.get(SIMULATE_VARIABLE), bool(os.environ.get(PROTECT_VARIABLE))
        for name in [*FRAMEWORKS, *(PROTECTED if protects else ())]:  # any of them may be what imports torch
            expect(name)
        when_imported("torch", lambda _: _start_parts(folder, launch_id, options, capacity, protects))


def _start_parts(folder: str, launch_id: str, options: tuple[bool, bool], capacity: str | None, protects: bool) -> None:
    require_version(PROBE)  # the other parts are built on it
    when_imported(
        "torch", lambda _: importlib.import_module("oomwise.integrations").attach(folder, launch_id, *options)
    )
    if capacity:
        when_imported(
            "torch", lambda _: importlib.import_module("oomwise.rehearse.simulation").simulating(int(capacity))
        )
    if protects:
        when_imported("torch", lambda _: importlib.import_module("oomwise.integrations.protect").protect_everything())
