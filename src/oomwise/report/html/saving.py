"""Writes the page where the user asked, and over nothing but an earlier page."""

import contextlib
import os

from oomwise._base.errors import OomwiseError
from oomwise.diagnose.findings import Report
from oomwise.report.html.page import MAKER, render_page
from oomwise.report.html.pictures import Pictures

_HEAD_BYTES = 256


def check_target(target: str, source: str) -> None:
    """Before the work, which may be long. `explain --html train.log` must not cost the log."""
    if os.path.isdir(target) or target in ("", "-"):
        raise OomwiseError(f"--html needs a file's name, and got {target!r}: try report.html")
    if not os.path.isdir(os.path.dirname(target) or os.curdir):
        raise OomwiseError(f"cannot write {target}, since its folder does not exist: make it first")
    if os.path.isfile(target) and os.path.getsize(target):
        is_source = os.path.exists(source) and os.path.samefile(source, target)
        if is_source or not _is_a_report(target):
            raise OomwiseError(f"--html would overwrite {target}, which is no earlier report: give it another name")


def _is_a_report(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return MAKER.encode() in file.read(_HEAD_BYTES)
    return False


def save_page(target: str, report: Report, pictures: Pictures, source: str) -> None:
    name = "a paste" if source == "-" else os.path.basename(os.path.abspath(source))
    page = render_page(report, pictures, name).encode()
    try:
        with open(target, "wb") as file:
            file.write(page)
    except OSError as error:
        raise OomwiseError(f"cannot write {target} ({error.strerror}): give --html another place") from error
