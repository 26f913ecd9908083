"""The folders in which libraries keep downloads, prepared data and compiled code."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

# These hold their own paths or nothing of use, so where they cannot be written they start empty.
EMPTY_CACHE_VARIABLES = ("HF_XET_CACHE", "TRITON_CACHE_DIR")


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


def model_caches(variables: Mapping[str, str]) -> list[Path]:
    """Returns the caches whose new downloads are kept, and makes those that are missing."""
    caches, folders = library_caches(variables), []
    for name, part in (("HF_HUB_CACHE", ""), ("TORCH_HOME", "hub")):
        with contextlib.suppress(KeyError, OSError):
            (caches[name] / part).mkdir(parents=True, exist_ok=True)
            folders.append((caches[name] / part).resolve())
    return folders


def keep_downloads(copy: Path, cache: Path) -> None:
    """Moves what is new in a cache's copy to the cache. A link comes after the files, so that it leads to one."""
    if copy.resolve() != copy:
        return
    files = [path for path in copy.rglob("*") if path.is_symlink() or path.is_file()]
    for file in sorted(files, key=Path.is_symlink):
        real = cache / file.relative_to(copy)
        if not os.path.lexists(real) and file.suffix not in (".incomplete", ".lock", ".partial"):
            unfinished = real.with_name(f"{real.name}.{os.getpid()}.incomplete")
            try:
                real.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, unfinished)
                unfinished.rename(real)
            except OSError:  # it is downloaded again when it is needed
                with contextlib.suppress(OSError):
                    unfinished.unlink()
                return
