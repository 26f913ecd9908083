"""The answer of `oomwise fit` on a terminal."""

import sys
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from oomwise._base.errors import printable
from oomwise._base.sizes import format_size
from oomwise._base.wording import describe_moment, describe_roles, describe_shape
from oomwise.diagnose.findings import FitReport, RehearsedDevice
from oomwise.report.screen import open_console, write_parts
from oomwise.report.terminal import in_full, row

_MODULES_SHOWN = 3


def show_fit(report: FitReport) -> None:
    device = report.devices["0"]
    verdict = Text("does not fit. ", "bold red") if report.out_of_memory else Text("fits. ", "bold green")
    parts: list[RenderableType] = [
        Text.assemble(("oomwise: ", "bold"), verdict if device["capacity"] else "", printable(report.outcome), "\n"),
        *(row(label, text) for label, text in _facts(device)),
        *(part for finding in report.findings for part in in_full(finding)),
        Text(""),
        *(row("note", note) for note in report.notes),
    ]
    write_parts(open_console(sys.stdout), parts)


def _facts(device: RehearsedDevice) -> Iterator[tuple[str, str]]:
    moment = describe_moment(device["peak_phase"], device["peak_step"] - 1)
    yield "peak", f"{format_size(device['peak_allocated'])} allocated, {moment}"
    yield (
        "reserved",
        f"{format_size(device['peak_reserved'])}, plus {format_size(device['context'])} for CUDA's context",
    )
    yield "roles", describe_roles(device["roles"])
    if device["modules"]:
        yield "modules", describe_roles(dict(list(device["modules"].items())[:_MODULES_SHOWN]))
    if device["input_shape"]:
        largest = device["largest_batch"]
        limit = "" if largest is None else f"; the largest that fits is about {largest:,}" if largest else "; none fits"
        yield "batch", f"{device['batch_size'] or 1:,}, with an input of {describe_shape(device['input_shape'])}{limit}"
