"""Compiles the null card for the CUDA libraries of the torch that is installed, and caches the result."""

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from oomwise._base.errors import OomwiseError

_LIBRARY = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")
_SOURCES = Path(__file__).with_name("c")
_FLAGS = "-shared -fPIC -fvisibility=hidden -Wall -Wextra -Werror -Wno-unused-parameter"
# By the prefix of its functions, the status with which each library says "not supported".
_NOT_SUPPORTED = {
    "cuda": 801,
    "cublas": 15,
    "cudnn": 3000,
    "cufft": 16,
    "curand": 204,
    "cusolver": 9,
    "cusparse": 10,
    "nccl": 5,
    "cu": 801,
}
_FUNCTION = re.compile(rf" [TWU] (({'|'.join(_NOT_SUPPORTED)})[A-Z]\w+)")
# These return no status and touch no device, so the real library answers. cuFile's are never called with no GPU.
_HOST_ONLY = re.compile(r"(Error|Status)(String|Name)|Version|Property$|ChannelDesc|^cuFile")
_CUBLAS_ROUTINE = re.compile(r"cublas(?!Lt|Xt|Get|Set|Logger)")


@functools.cache
def build_library() -> Path:
    if not (torch_libraries := _torch_libraries()):
        raise OomwiseError("the null card needs Linux and a CUDA build of torch: install one in this environment")
    cuda_libraries = sorted(set(re.findall(r"=> (/.*/lib(?:cu|nccl)[^/]+) \(", _run("ldd", *torch_libraries))))
    runtime = re.search(r"libcudart\.so\.(1[23])", " ".join(cuda_libraries))
    if runtime is None:
        raise OomwiseError("the null card needs a build of torch for CUDA 12 or 13: install one in this environment")
    libraries = [*torch_libraries, *(Path(path) for path in cuda_libraries if not path.endswith(_LIBRARY))]
    sources = sorted(_SOURCES.glob("*.[ch]"))
    identity = (
        [path.read_bytes() for path in (*sources, Path(__file__))],
        [(one.name, one.stat().st_size) for one in libraries],
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "oomwise")
    folder = cache / f"null-card-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    if not (folder / _LIBRARY).exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            _compile(folder, [one for one in sources if one.suffix == ".c"], libraries, int(runtime[1]))
        except OSError as error:
            raise OomwiseError(
                f"cannot write {folder}: {error.strerror}; set XDG_CACHE_HOME to another folder"
            ) from None
    return folder / _LIBRARY


def _torch_libraries() -> list[Path]:
    spec = importlib.util.find_spec("torch")
    folder = Path(spec.origin).with_name("lib") if spec and spec.origin and sys.platform == "linux" else None
    return sorted([*folder.glob("*cuda*.so"), *folder.glob("*nvrtc.so")]) if folder else []


def has_cuda_build() -> bool:
    return bool(_torch_libraries())


def _compile(folder: Path, sources: list[Path], libraries: list[Path], major_version: int) -> None:
    """Of several processes that build at once, the first to finish wins. A job must not meet two copies."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (built := Path(scratch, "built")).mkdir()
        rest, library = Path(scratch, "rest.c"), built / _LIBRARY
        rest.write_text("\n".join(_stubs(libraries)))
        options = f"-I{_SOURCES}", f"-DRUNTIME_VERSION={major_version * 1000 + 80}", f"-Wl,-soname,{_LIBRARY}"
        flags = _run(sys.executable, "-c", "import torch; print(torch._C._cuda_getArchFlags())")
        architectures = ",".join(sorted(set(re.findall(r"sm_(\d+)", flags)), key=int))
        compiler = shlex.split(os.environ.get("CC", "cc"))
        _run(
            *compiler,
            *_FLAGS.split(),
            *options,
            f"-DCOMPILED_ARCHITECTURES={architectures}",
            *sources,
            rest,
            "-o",
            library,
            "-ldl",
            "-pthread",
        )
        for name in _OTHER_NAMES:
            (built / name).symlink_to(_LIBRARY)
        try:
            built.rename(folder)
        except OSError:
            if not (folder / _LIBRARY).exists():
                raise


def _stubs(libraries: list[Path]) -> Iterator[str]:
    """Yields a weak definition of every function of those libraries, so that no call reaches the real one."""
    yield '#include "card.h"'
    for name, prefix in sorted(set(_FUNCTION.findall(_run("nm", "--dynamic", *libraries)))):
        if not _HOST_ONLY.search(name):
            answer = "launch()" if _CUBLAS_ROUTINE.match(name) else f'refuse("{name}", {_NOT_SUPPORTED[prefix]})'
            yield f"API __attribute__((weak)) int {name}(void) {{ return {answer}; }}"


def _run(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise OomwiseError(f"building the null card needs `{command[0]}`: install a C compiler and binutils") from None
    except subprocess.CalledProcessError as error:
        problem = next((line for line in error.stderr.splitlines() if "error" in line), error.stderr.strip())
        raise OomwiseError(
            f"`{command[0]}` could not build the null card: {problem}; set CC to another compiler"
        ) from None
