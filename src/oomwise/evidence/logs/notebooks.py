"""Extracts a Jupyter notebook's output. Its code and prose are left out, since they may quote errors."""

import json
import re
from collections.abc import Iterator

from oomwise._base.sizes import MIB

LARGEST_BYTES = 24 * MIB

_START = re.compile(r'\A\W*\{\s*"(?:nbformat|nbformat_minor|metadata)"\s*:|\{\s*"cells"\s*:')
_CELL_SOURCE = re.compile(r'"source":\s*\[(?:\s*"[^"\\]*(?:\\.[^"\\]*)*",?)*\s*\]')


def may_be_notebook(head: str) -> bool:
    return _START.search(head[:200]) is not None


def notebook_output(text: str) -> str | None:
    """Returns the output of all cells, or None if `text` is not a notebook."""
    try:
        cells = json.loads(text)["cells"]
        return "".join(part for cell in cells for output in cell.get("outputs", ()) for part in _parts(output))
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        # A truncated or hand-edited notebook is not valid JSON, but still reads as a log once its source is gone.
        return _CELL_SOURCE.sub("", text) if '"cell_type"' in text else None


def _parts(output: dict[str, object]) -> Iterator[str]:
    data = output.get("data")
    text = data.get("text/plain") if isinstance(data, dict) else output.get("text")
    yield from text if isinstance(text, list) else [str(text or "")]
    if "text" not in output:
        yield "\n"
    if "ename" in output:
        traceback = output.get("traceback")
        lines = traceback if isinstance(traceback, list) else []
        has_message = bool(lines) and str(output.get("evalue") or "")[:40] in lines[-1]
        yield "\n".join([*lines, "" if has_message else f"{output['ename']}: {output.get('evalue')}", "\n"])
