"""However a log was saved, and however large it is, it gives the same answer."""

import bz2
import gzip
import html
import json
import lzma
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from log_samples import BACKWARD, GIB, bar, explain, message, old_message, prefixed, process, size, steps

from oomwise import OomwiseError
from oomwise.evidence.logs.skimming import BLOCK_BYTES, skim

ERROR = message(live=12, spare=8, clauses=process(2, 77) + process(21))
LOG = "vocab_size: 32768\n" + steps(400, 402) + BACKWARD + ERROR


def wrapped(text, width):
    return "".join(f"{line[at : at + width]}\n" for line in text.splitlines() for at in range(0, len(line), width))


def notebook(log):
    printed, _, traceback = log.partition("Traceback")
    outputs = [
        {"output_type": "stream", "name": "stdout", "text": printed.splitlines(keepends=True)},
        {"output_type": "error", "ename": "E", "evalue": ERROR[24:], "traceback": f"Traceback{traceback}".splitlines()},
    ]
    cells = [{"cell_type": "markdown", "source": [old_message()]}, {"cell_type": "code", "outputs": outputs}]
    return json.dumps({"cells": cells, "nbformat": 4}, indent=1)


def each_line(form):
    return lambda log: "".join(form(line) + "\n" for line in log.splitlines())


FORMS = {
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "double-spaced": lambda log: log.replace("\n", "\n\n"),
    "one line": lambda log: log.replace("\n", " "),
    "bom": lambda log: log.encode("utf-8-sig"),
    "utf-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": lambda log: f"\ufeff{log}".encode("utf-16-be"),
    "utf-32": lambda log: log.encode("utf-32"),
    "binary bytes": lambda log: log.encode().replace(b"Traceback", b"\x01\x02\x80\xfe\0\nTraceback"),
    "utf-16 without a mark": lambda log: log.encode("utf-16-be"),
    "utf-16 appended to utf-8": lambda log: b"started\n" * 200 + log.encode("utf-16"),
    "invalid bytes": lambda log: b"\xff\xc3 x\n" + log.encode().replace(b" MiB", b"\xa0MiB").replace(b" G", b"\xa0G"),
    "leading zeros": lambda log: b"\0" * 5000 + log.encode(),
    "colours": lambda log: "".join(f"\x1b[1;31m{word}\x1b[0m " for word in log.split(" ")),
    "colours without escapes": each_line(lambda line: f"[0;31m{line}[0m"),
    "progress bars": lambda log: log.replace("Traceback", bar(3, 9, "Map: ") + "Traceback"),
    "a bar inside the message": lambda log: log.replace("is free. ", f"is free. {bar(3, 9, 'Map: ')}\n"),
    "repr": repr,
    "json": lambda log: json.dumps({"status": "failed", "error": log}),
    "json twice": lambda log: json.dumps(json.dumps({"error": repr(log)})),
    "docker json": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr", "time": "2031"})),
    "html": html.escape,
    "html by number": lambda log: log.replace('"', "&#34;").replace(" ", "&nbsp;").replace("\n", "<br>"),
    "word wrap": each_line(lambda line: textwrap.fill(line, 72)),
    "hard wrap": lambda log: wrapped(log, 41),
    "fenced": lambda log: f"```python\n{log}```",
    "gzip": lambda log: gzip.compress(log.encode("utf-16")),
    "bzip2": lambda log: bz2.compress(log.encode()),
    "xz": lambda log: lzma.compress(log.encode()),
    "notebook": notebook,
    "truncated notebook": lambda log: notebook(log)[:-30],
    "fenced notebook": lambda log: f"```json\n{notebook(log)}\n```",
}
PREFIXES = [
    "> ",
    "> > ",
    "2031-04-12T09:15:02.1234567Z ",
    "2031-04-12 09:15:02,123 - ERROR - ",
    "2031-04-12 09:15:02,123 - trainer.loop - ERROR - ",
    "2031-04-12T09:15:02.1Z stderr F ",
    "[2031-04-12 09:15:02] ",
    "Apr 12 09:15:02 node3 python[88]: ",
    "\x1b[36m(Worker pid=88, ip=192.0.2.1)\x1b[0m ",
    "(Engine pid=88) ERROR 04-12 09:15:02 [core.py:7] ",
    "node3: ",
    "trainer-1  | ",
    "E       ",
    "build\tTrain the model\t2031-04-12T09:15:02.1234567Z ",
]
FORMS |= {prefix: lambda log, prefix=prefix: prefixed(prefix, wrapped(log, 90)) for prefix in PREFIXES}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_answer(form):
    plain = explain(LOG)

    assert [(finding.cause, finding.step) for finding in plain.findings] == [
        ("fragmentation", 402),
        ("large-logits", 402),
    ]
    assert explain(form(LOG)) == plain


@pytest.mark.parametrize("prefix", ["[rank3]: ", "3: ", "0: [rank3]: ", "[default3]:", "[1,3]<stderr>:", "[rank: 3] "])
def test_a_rank_prefix_adds_only_the_rank(prefix):
    expected = explain(LOG)
    for finding in expected.findings:
        finding.rank = 3

    assert explain(prefixed(prefix, wrapped(LOG, 90))) == expected
    assert explain(wrapped(prefixed(prefix, LOG), 90)) == expected


def test_a_windows_path_keeps_its_backslashes_through_escaping():
    log = LOG.replace("/work/run/", "C:\\new\\runs\\")

    assert {explain(form).findings[0].location for form in (log, repr(log), json.dumps(log))} == {
        r"C:\new\runs\fit.py:71"
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_path_keeps_its_letters(encoding):
    log = LOG.replace("/work/run/", "/работа/模型/") + "Загрузка данных\n" * 200

    assert explain(log.encode(encoding)).findings[0].location == "/работа/模型/fit.py:71"


@pytest.mark.parametrize("wording", [": the pool is exhausted", ""])
@pytest.mark.parametrize("kind", ["torch.OutOfMemoryError", "torch.cuda.OutOfMemoryError", "OutOfMemoryError"])
def test_an_out_of_memory_error_counts_in_any_wording(kind, wording):
    report = explain(f"{BACKWARD}{kind}{wording}\n")

    assert report.out_of_memory
    assert (report.findings[0].where, report.findings[0].location) == ("cuda", "/work/run/fit.py:71")


@pytest.mark.parametrize(
    "line",
    [
        "    except torch.OutOfMemoryError:",
        "    study.optimize(objective, catch=(torch.cuda.OutOfMemoryError,))",
    ],
)
def test_another_use_of_that_name_does_not_count(line):
    assert not explain(f"{BACKWARD}{line}\nKeyError: 'labels'\n").out_of_memory


def test_a_known_wording_outranks_the_type():
    report = explain("OutOfMemoryError: Task was killed due to the\nnode running low on memory.\n")

    assert [finding.where for finding in report.findings] == ["host"]


GIBS = st.floats(0, 500)


@given(GIBS, st.floats(1, 500), GIBS, GIBS, GIBS, st.integers(12, 200), st.sampled_from(PREFIXES))
def test_any_figures_read_back_at_any_width(request, capacity, free, live, spare, width, prefix):
    figures = explain(prefixed(prefix, wrapped(message(request, capacity, free, live, spare), width))).figures

    expected = {"requested": request, "capacity": capacity, "free": free, "allocated": live, "reserved": live + spare}
    for key, gib in expected.items():
        assert (figures[key] or 0) == pytest.approx(gib * GIB, rel=0.006, abs=2), size(gib)


@given(st.integers(0, len(ERROR)))
def test_a_message_cut_anywhere_gives_no_wrong_figure(length):
    whole, cut = explain(ERROR).figures, explain("x\n" + ERROR[:length]).figures or {}

    assert all(cut[key] in (None, whole[key]) for key in cut)


WORDS = [*LOG.split(" "), "\n", "\\", "\\u", "\\ud800", '"', '{"log":', "Killed", "Trial 1", "9" * 5000, "%|", "İ"]


@settings(max_examples=150)
@given(st.one_of(st.binary(), st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=60).map(" ".join)))
def test_any_input_gets_an_answer_or_one_line(log):
    try:
        report = explain(log)
    except OomwiseError as error:
        assert "\n" not in str(error)
    else:
        assert report.out_of_memory == bool(report.findings)
        assert json.dumps(report.to_dict(), ensure_ascii=False).encode()


def filler(size_bytes):
    line = "the loader reports that everything is fine" + "." * 400 + "\n"
    return (line * (size_bytes // len(line) + 1))[: size_bytes - 1] + "\n"


@pytest.mark.parametrize(("offset", "encoding"), [(-30, "utf-8"), (-7, "utf-8"), (300, "utf-16"), (0, "utf-16-le")])
def test_an_error_across_two_blocks_deep_in_a_log_is_found(offset, encoding):
    start, _, end = LOG.partition("\n")
    before = f"{filler(6 * BLOCK_BYTES)}{start}\n"
    before += filler(30 * BLOCK_BYTES - len(before) - end.index("out of memory") + offset)

    assert explain((before + end + filler(12 * BLOCK_BYTES)).encode(encoding)) == explain(LOG)


@pytest.mark.parametrize("content", [steps(1, 1), ERROR, "no line ends "])
def test_what_is_kept_of_a_log_is_bounded(content):
    block = (content * (BLOCK_BYTES // len(content) + 1)).encode()[:BLOCK_BYTES]

    assert sum(map(len, skim(block for _ in range(100)))) <= 50 * BLOCK_BYTES
