"""What a trial run may keep outside its scratch folder, and the variables that keep it from publishing anything."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from oomwise._base.job_environment import TRIAL_VARIABLE

NOTHING_PUBLISHED = {
    TRIAL_VARIABLE: "1",  # the Hugging Face Hub has no variable that stops only uploads
    "WANDB_MODE": "disabled",
    "COMET_MODE": "disabled",  # for Trainer's callback; Comet itself reads the next two
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}
# Libraries that fail if they cannot write to their cache.
CACHE_VARIABLES = ("HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE", "TRITON_CACHE_DIR")


def model_caches(variables: Mapping[str, str]) -> list[Path]:
    """Returns the folders that Hugging Face and torch download models to, and makes those that are missing."""
    home = variables.get("HOME") or os.path.expanduser("~")
    cache = variables.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    hugging_face = os.path.join(variables.get("HF_HOME") or os.path.join(cache, "huggingface"), "hub")
    hugging_face = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or hugging_face
    torch_hub = os.path.join(variables.get("TORCH_HOME") or os.path.join(cache, "torch"), "hub")
    folders = []
    for folder in (Path(os.path.expanduser(name)).resolve() for name in (hugging_face, torch_hub)):
        # `HF_HUB_CACHE=.` must not leave the whole project unguarded.
        if not any(own.is_relative_to(folder) for own in (Path.cwd(), Path(home).resolve())):
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                folders.append(folder)
    return folders


def named_paths(command: list[str], variables: Mapping[str, str]) -> Iterator[Path]:
    """Yields the places that the command is likely to write to: its arguments', the home and the temporary folders."""
    words = [word.rpartition("=")[2] for word in command[1:]]
    for word in (*words, *(variables.get(name, "") for name in ("HOME", "TMPDIR", "HF_HOME", "SCRATCH")), "/var/tmp"):
        if word and (os.path.isabs(word) or os.path.exists(word) or os.path.exists(os.path.dirname(word))):
            yield Path(os.path.realpath(word))
