"""Gives MLflow a throw-away store in a trial run that cannot reach its server, so that the job goes on."""

import os
from pathlib import Path
from types import ModuleType

from oomwise._base.job_environment import OFFLINE_VARIABLE, TRIAL_VARIABLE


def log_to_scratch(registry: ModuleType) -> None:
    if os.environ.get(OFFLINE_VARIABLE):
        folder = Path(os.environ[TRIAL_VARIABLE], "mlflow").as_uri()
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        for scheme in ("http", "https", "databricks"):
            registry._tracking_store_registry.register(scheme, lambda **_: registry._get_file_store(folder))
