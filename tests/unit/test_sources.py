"""What `explain` does with a file or a paste, as the user meets it."""

import gzip
import io
import json
import pickle
import random
import struct
import sys
import zipfile

import pytest
from log_samples import BACKWARD, explain, message, steps

import oomwise
from oomwise.evidence.sources import as_source
from oomwise.report.bar import draw_bar

FRAGMENTED = message(request=4, free=2, live=12, spare=6, clauses="Process 9 has 3.00 GiB memory in use. ")
FRAGMENTED = FRAGMENTED.replace("Of the", "Process 8 has 19.00 GiB memory in use. Of the")


def archive(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(name, b"x")
    return buffer.getvalue()


BAD_FILES = {
    "is empty": b"",
    "holds no text": b" \r\n\n\0\0",
    "is binary": random.Random(0).randbytes(4000),
    "is truncated": gzip.compress(steps(1, 5000).encode())[:2000],
    "is a model checkpoint": archive("model/data.pkl"),
    "model checkpoint": pickle.dumps(0x1950A86A20F9469CFC6C, 2),
    "checkpoint": struct.pack("<Q", 20) + b'{"weight":{}}',
    "is an archive": archive("logs/train.log"),
    "is a picture": b"\x89PNG\r\n\x1a\n",
    "notebook with no output": json.dumps({"cells": [{"source": [message()], "outputs": []}]}).encode(),
    "pass its folder": b'{"kind":"launch","format":1}\n',
}


@pytest.mark.parametrize(("says", "content"), BAD_FILES.items(), ids=BAD_FILES)
def test_a_bad_file_is_named_in_one_line(tmp_path, says, content):
    (path := tmp_path / "train.log").write_bytes(content)

    with pytest.raises(oomwise.OomwiseError, match=rf"\A\S+train.log .*{says}.*\Z"):
        oomwise.explain(path)


def test_an_empty_paste_exits_with_2(project):
    done = project.oomwise("explain", "-", "--json", input="")

    assert done.returncode == 2 and done.stderr == f"oomwise: {json.loads(done.stdout)['error']}\n"


def test_a_kind_is_told_by_content():
    contents = (pickle.dumps({"segments": []}), gzip.compress(pickle.dumps({})), b"text")

    assert [as_source(io.BytesIO(content), "x").kind for content in contents] == ["snapshot", "snapshot", "log"]


def test_a_file_cut_after_its_error_is_answered_with_a_note():
    report = explain(gzip.compress((message() + "".join(f"{n**3}\n" for n in range(5000))).encode())[:-500])

    assert report.findings[0].cause == "device-full"
    assert "truncated" in report.notes[0]


def test_a_paste_is_drawn_in_ascii_and_stays_text(project):
    log = "Resuming from last.pt\n" + BACKWARD.replace("/work/run", "[bold]\x1b[2J[/rank0]\x07") + FRAGMENTED

    done = project.oomwise("explain", "-", input=log, env={"PYTHONIOENCODING": "ascii"})

    assert done.returncode == 0 and done.stdout.isascii() and "?" not in done.stdout
    assert f"[{'#' * 28}{'=' * 13}{'%' * 7}{':' * 2}{'.' * 5}] 24 GiB" in done.stdout
    assert f" {'+' * 9} 4 GiB" in done.stdout and "= reserved but unusable 6 GiB" in done.stdout
    assert "[bold][/rank0]/fit.py:71" in done.stdout and "\x1b" not in done.stdout


def test_a_hint_in_brief_still_gives_its_command(project):
    project.write("Resuming from last.pt\n" + BACKWARD + FRAGMENTED, "train.log")

    lines = project.oomwise("explain", "train.log").stdout.splitlines()

    assert len(lines) <= 24 and "  settle   oomwise run /work/run/fit.py" in lines


@pytest.mark.parametrize("columns", [45, 69, 109])
def test_the_bar_fits_whatever_the_figures(columns):
    figures = explain(message(request=13000, live=30)).figures

    rows = [text.plain for _, text in draw_bar(figures, columns, is_ascii=False)]

    assert max(map(len, rows)) <= columns
    assert rows[1].endswith("+> 12.7 TiB, 542 × the device")
    assert list(draw_bar({"requested": 1, "capacity": None}, columns, is_ascii=False)) == []


def test_a_paste_loads_neither_torch_nor_the_supervisor(project):
    probe = "import sys, oomwise.cli; oomwise.explain('-'); print({'torch', 'psutil', 'rich'} & set(sys.modules))"

    assert project.call([sys.executable, "-c", probe], input=message()).stdout == "set()\n"
