"""The folders in which libraries keep downloads, prepared data and compiled code."""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

# These hold their own paths or nothing of use, so where they cannot be written they start empty.
EMPTY_CACHE_VARIABLES = ("HF_XET_CACHE", "TRITON_CACHE_DIR")
_OWN_PATHS = {
    "HF_HUB_CACHE": re.compile(r"(models|datasets|spaces|kernels)--|\.locks/|CACHEDIR\.TAG$"),
    "TORCH_HOME": re.compile(r"(hub|kernels)/"),
}


def library_caches(variables: Mapping[str, str]) -> dict[str, Path]:
    """Returns the folder that each of these variables names, or would by default."""
    home = variables.get("HOME") or os.path.expanduser("~")
    cache = variables.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    hugging_face = variables.get("HF_HOME") or os.path.join(cache, "huggingface")
    defaults = {
        "HF_HUB_CACHE": variables.get("HUGGINGFACE_HUB_CACHE") or os.path.join(hugging_face, "hub"),
        "HF_DATASETS_CACHE": os.path.join(hugging_face, "datasets"),
        "HF_MODULES_CACHE": os.path.join(hugging_face, "modules"),
        "TORCH_HOME": os.path.join(cache, "torch"),
        "TORCH_EXTENSIONS_DIR": os.path.join(cache, "torch_extensions"),
    }
    folders = {name: Path(os.path.expanduser(variables.get(name) or one)).resolve() for name, one in defaults.items()}
    # `HF_HUB_CACHE=.` must not make a cache of the whole project.
    own = Path.cwd(), Path(home).resolve()
    return {name: folder for name, folder in folders.items() if not any(one.is_relative_to(folder) for one in own)}


def is_cached(path: Path, caches: Mapping[str, Path]) -> bool:
    """Whether a library wrote it for itself. The two caches of models may be folders that hold results too."""
    inside = ((name, path.relative_to(cache)) for name, cache in caches.items() if path.is_relative_to(cache))
    return any(name not in _OWN_PATHS or _OWN_PATHS[name].match(rest.as_posix()) for name, rest in inside)


def _is_download(path: Path, caches: Mapping[str, Path]) -> bool:
    """To add files to a repository of torch's hub would mix two versions of it."""
    if os.path.lexists(path) or path.suffix in (".incomplete", ".lock", ".partial"):
        return False
    if (hub := caches.get("TORCH_HOME")) and path.is_relative_to(hub := hub / "hub"):
        top = hub / path.relative_to(hub).parts[0]
        return top.name == "checkpoints" or not top.exists()
    return is_cached(path, {name: one for name, one in caches.items() if name == "HF_HUB_CACHE"})


def keep_downloads(written: Mapping[Path, Path | None], caches: Mapping[str, Path]) -> None:
    """Copies new downloads to the real caches. A link comes after the files, so that it leads to one."""
    downloads = [(file, path) for path, file in written.items() if file and _is_download(path, caches)]
    for file, path in sorted(downloads, key=lambda one: one[0].is_symlink()):
        unfinished = path.with_name(f"{path.name}.{os.getpid()}.incomplete")
        try:
            if not (file.is_symlink() and file.readlink().is_absolute()):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, unfinished, follow_symlinks=False)
                unfinished.rename(path)
        except OSError:  # it is downloaded again when it is needed
            with contextlib.suppress(OSError):
                unfinished.unlink()
            return
