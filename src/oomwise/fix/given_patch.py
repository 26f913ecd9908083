"""`oomwise fix --patch`: reads anybody's diff, and proves it as one of oomwise's own edits is proven."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from oomwise._base.errors import OomwiseError
from oomwise.source.reach import SourceEdit

_WAY_OUT = "make it with `git diff`, in the folder that the job runs in"


def _git_apply(diff: bytes, folder: str, *options: str) -> subprocess.CompletedProcess[bytes]:
    """No repository and no setting of the user's is seen, so the result depends on the diff alone."""
    variables = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CEILING_DIRECTORIES": os.path.dirname(folder)}
    command = ["git", "apply", "--whitespace=nowarn", *options]
    try:
        return subprocess.run(command, input=diff, cwd=folder, env=variables, capture_output=True)
    except FileNotFoundError as error:
        raise OomwiseError("--patch needs git, which reads the diff: install it") from error


def _names_in(diff: bytes, strip: str) -> tuple[list[Path], list[str]]:
    """Returns the diff's files, and the options that read it. One that was typed may have wrong counts of lines."""
    for options in ([strip], [strip, "--recount"]):
        with tempfile.TemporaryDirectory() as folder:
            listed = _git_apply(diff, folder, *options, "--numstat", "-z").stdout
        if names := [Path(os.fsdecode(entry.split(b"\t", 2)[-1])) for entry in listed.split(b"\0") if entry]:
            return list(dict.fromkeys(names)), options
    raise OomwiseError(f"the patch is no unified diff, or is empty: {_WAY_OUT}")


def _applied(diff: bytes, root: Path, names: list[Path], *options: str) -> SourceEdit | None:
    """Applies it to copies. A file that it removes stays in the edit as it is."""
    before = {root / name: (root / name).read_bytes() for name in names if (root / name).is_file()}
    with tempfile.TemporaryDirectory() as folder:
        for path, data in before.items():
            (copy := Path(folder, path.relative_to(root))).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
        if _git_apply(diff, folder, *options).returncode:
            return None
        after = {root / name: Path(folder, name).read_bytes() for name in names if Path(folder, name).exists()}
    return SourceEdit(*({path.resolve(): data for path, data in files.items()} for files in (before, after)))


def read_patch(diff: bytes) -> tuple[SourceEdit, bool]:
    """Returns the files without and with the diff, and whether the working tree has it already."""
    # `git diff` starts its paths at the top of the repository.
    top = next((one for one in (Path.cwd(), *Path.cwd().parents) if (one / ".git").exists()), Path.cwd())
    strip = "-p1" if re.search(rb'^(?:---|\+\+\+) "?[ab]/', diff, re.MULTILINE) else "-p0"
    names, options = _names_in(diff, strip)
    for root in dict.fromkeys([Path.cwd(), top]):
        if outside := [name for name in names if not (root / name).resolve().is_relative_to(top.resolve())]:
            raise OomwiseError(f"the patch changes {outside[0]}, which is outside this project: {_WAY_OUT}")
        if edit := _applied(diff, root, names, *options, "--reverse"):
            return SourceEdit(edit.after, edit.before), True
        if edit := _applied(diff, root, names, *options):
            if removed := edit.before.keys() - edit.after.keys():
                raise OomwiseError(f"the patch removes {min(removed).name}, which a trial run cannot: leave that out")
            return edit, False
    raise OomwiseError(
        f"the patch does not apply to {', '.join(map(str, names[:3]))}, nor is it there already: {_WAY_OUT}"
    )
