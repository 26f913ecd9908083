"""What `oomwise fix` concludes from the results of two runs, and how it writes a patch."""

import gzip
import math
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from oomwise import OomwiseError, Report
from oomwise.diagnose.fixes import ROUNDING, Edit
from oomwise.evidence.fingerprints import StepResult
from oomwise.fix.apply import apply_edits
from oomwise.fix.difference import difference_between
from oomwise.fix.output import Variation, last_error, printed_lines
from oomwise.fix.proof import Prover
from oomwise.fix.runs import Run
from oomwise.fix.search import edit_of
from oomwise.fix.written_files import lines_of
from oomwise.source.project import Project
from oomwise.source.reach import SourceEdit

EXACT = Edit("", changes_results=False)
RISKY = Edit("", changes_results=True, reason="why")
ROUNDS = Edit("", changes_results=True, reason=ROUNDING)
DISCARDS = Edit("", changes_results=True, reason="why", discards_data=True)
FREES = SourceEdit({Path("a.py"): b"x = f()\n"}, {Path("a.py"): b"x = f()\ndel x\n"})


def run(*losses, output=("score 0.5",), died=False, checksum=None, errors=(), **files):
    steps = [StepResult([loss], checksum or hash(repr(loss)), [loss]) for loss in losses]
    written = {Path(name): text.split("\n") for name, text in files.items()}
    return Run(Report(out_of_memory=died), {0: steps}, list(output), errors=list(errors), files=written)


@pytest.mark.parametrize(
    ("original", "again", "edited", "remedy", "status"),
    [
        (run(1, 2), None, run(1, 2), EXACT, "verified"),
        (run(1, math.nan), None, run(1, math.nan), RISKY, "verified"),
        (run(1, 2), run(1, 2), run(1, 2 + 1e-9), EXACT, "changes-results"),
        (run(1, 2), run(1, 2), run(1, 2, checksum=7), EXACT, "changes-results"),
        (run(1, 2), run(1, 2), run(1), EXACT, "changes-results"),
        (run(1, 2), run(1, 2), run(1, 2, output=["score 0.6"]), EXACT, "changes-results"),
        (run(1, 2), run(1, 2), run(1, 2, output=[]), EXACT, "changes-results"),
        (run(1, 2), None, run(1, 2), DISCARDS, "changes-results"),
        (run(1, 2), None, run(1, 2 + 1e-5), ROUNDS, "verified"),
        (run(1, 2), run(1, 2), run(1, 2 + 1e-4), ROUNDS, "changes-results"),
        # The original differs from itself.
        (run(1, 2), run(1, 2.001), run(1, 2.003), EXACT, "verified"),
        (run(1, 2), run(1, 2.001), run(1, 2.005), EXACT, "changes-results"),
        (run(1, 2), run(1, 2.001), run(1, 2.001), RISKY, "unverified"),
        (run(1, output=["pid 7"]), run(1, output=["pid 8"]), run(1, output=["pid 9"]), EXACT, "verified"),
        # No line is left out for its wording, and no file for its name.
        (
            run(1, output=["speed: 2"]),
            run(1, output=["speed: 2"]),
            run(1, output=["speed: 0"]),
            EXACT,
            "changes-results",
        ),
        (run(1, errors=["a.py:… norm 2"]), run(1, errors=["a.py:… norm 2"]), run(1), EXACT, "changes-results"),
        (run(1, log="a 1"), None, run(1, log="a 1"), EXACT, "verified"),
        (run(1, log="a 1"), run(1, log="a 1"), run(1, log="a 2"), EXACT, "changes-results"),
        (run(1, log="a\nb"), run(1, log="a\nb"), run(1, log="b\na"), EXACT, "changes-results"),
        (run(1, log="a"), run(1, log="a"), run(1), EXACT, "changes-results"),
        (run(1), run(1), run(1, log="a"), EXACT, "changes-results"),
        (run(1, log="t 1 x 5"), run(1, log="t 2 x 5"), run(1, log="t 3 x 5"), EXACT, "verified"),
        (run(1, log="t 1 x 5"), run(1, log="t 2 x 5"), run(1, log="t 3 x 6"), EXACT, "changes-results"),
        (run(1, run_1="x 5"), run(1, run_2="x 5"), run(1, run_3="x 5"), EXACT, "verified"),
        (run(1, run_1="x 5"), run(1, run_2="x 5"), run(1, run_3="x 6"), EXACT, "changes-results"),
        (run(1, output=["in abc"]), run(1, output=["in xyz"]), run(1, output=["in klm"]), EXACT, "verified"),
        (run(1, w="#a 1.0 2.0"), None, run(1, w="#b 1.0 2.00001"), ROUNDS, "verified"),
        (run(1, w="#a 1.0 2.0"), run(1, w="#a 1.0 2.0"), run(1, w="#b 1.0 2.1"), ROUNDS, "changes-results"),
        (run(1, w="#a"), run(1, w="#a"), run(1, w="#b"), ROUNDS, "changes-results"),
        # It died, so the rest has no reference.
        (run(1, died=True), None, run(1, 2, output=["score 0.5", "done"]), EXACT, "verified"),
        (run(1, died=True), None, run(1, 2), RISKY, "unverified"),
        (run(died=True), None, run(1, 2), EXACT, "unverified"),
        (run(output=[]), None, run(output=[]), EXACT, "unverified"),
    ],
)
def test_the_status(original, again, edited, remedy, status):
    original.lines_run = {Path("a.py"): {1}}

    assert Prover(original, False, lambda *_: again).prove(edited, [remedy], FREES).status == status


def test_where_the_original_differs_from_itself_an_edit_that_could_change_a_value_is_not_verified():
    detaches = FREES._replace(after={Path("a.py"): b"x = f().detach()\n"})

    assert (
        Prover(run(1, 2), False, lambda *_: run(1, 2.001)).prove(run(1, 2.001), [EXACT], detaches).status
        == "unverified"
    )


def test_on_a_simulated_gpu_the_reference_has_no_cap():
    prover = Prover(run(died=True), True, lambda is_capped, _: None if is_capped else run(1, 2))

    assert prover.prove(run(1, 2), [RISKY], SourceEdit())[1:] == (
        "Losses and weights are identical over 2 steps, and so is the output.",
        2,
    )


def test_output_is_read_as_a_terminal_shows_it():
    text = " 5%\r100%\r\ntensor(0.5, device='cuda:0',\n   grad_fn=<Div>)\noomwise: warning\na.py:31 auc 0.9\n"

    assert printed_lines(text) == ["100%", "tensor(0.5)", "a.py:… auc 0.9"]


def test_a_job_that_died_has_printed_no_result_after_its_first_error():
    stderr = "auc 0.91\nTraceback (most recent call last):\nKeyError: 1\nChildError: 2\n"

    assert (printed_lines(stderr, has_died=True), last_error(stderr)) == (["auc 0.91"], "KeyError: 1")


class Exploding:
    def __reduce__(self):
        return pytest.fail, ("a file's code was run",)


WHOLE = torch.arange(8.0)


@pytest.mark.parametrize(
    ("save", "one", "other", "is_same"),
    [
        (torch.save, {"w": WHOLE[2:4]}, {"w": WHOLE[2:4].clone().requires_grad_()}, True),
        (torch.save, {"w": WHOLE[2:4]}, {"w": WHOLE[3:5]}, False),
        (torch.save, torch.zeros(9999), torch.zeros(9999).index_fill(0, torch.tensor(77), 1e-9), False),
        (torch.save, WHOLE.view(2, 4).T, WHOLE.flip(0).view(2, 4).T, False),
        (torch.save, [WHOLE, WHOLE], [WHOLE], False),
        (torch.save, {"step": 1, "x": Exploding()}, {"step": 2, "x": Exploding()}, False),
        (torch.save, torch.nn.Tanh(), torch.nn.ReLU(), False),
        (torch.save, {"best": None}, {}, False),
        (lambda value, file: np.savez(file, value), np.ones(3), np.ones(3), True),
        (lambda value, file: np.savez(file, value), np.ones(3), np.zeros(3), False),
        (pickle.dump, {"a": np.ones(3)}, {"a": np.zeros(3)}, False),
        (lambda value, file: file.write(value), b"PK\x03\x04 torn", b"PK\x03\x04 tore", False),
    ],
)
def test_files_are_compared_by_value(tmp_path, save, one, other, is_same):
    for name, value in {"one": one, "other": other}.items():
        with open(tmp_path / name, "wb") as file:
            save(value, file)

    assert (lines_of(tmp_path / "one") == lines_of(tmp_path / "other")) == is_same


TRAINING = """
results = {"rows": []}
rows, saved = results["rows"], load()
for x in data:
    features = backbone(x)
    loss = head(features).mean()
    loss.backward()
    rows.append(features.mean())
    if is_late:
        LATE
"""
NO_GRAD = "    features = backbone(x)", "    with torch.no_grad(): features = backbone(x)"
DETACH = "features.mean()", "features.mean().detach()"
DELETE = "for x in data", "del saved\nfor x in data"


@pytest.mark.parametrize(
    ("change", "late", "could_matter"),
    [
        (NO_GRAD, "adam.add_param_group({'params': backbone.parameters()})", True),
        (NO_GRAD, "features.sum().backward()", True),
        (NO_GRAD, "torch.save(backbone.state_dict(), 'last.pt')", False),
        (DETACH, "loss = loss + sum(rows)", True),
        (DETACH, "print(sum(rows))", False),
        (DELETE, "print(saved['step'])", True),
        (DELETE, "saved = {}; torch.save(saved, 'last.pt')", False),
        (("    if is_late", "    rows.clear()\n    if is_late"), "torch.save(results, 'last.pt')", True),
        (("rate = 1", "rate = 2"), "rate = 1", True),
    ],
)
def test_a_line_that_did_not_run_is_named_if_it_could_use_what_the_edit_changes(change, late, could_matter):
    source, path = TRAINING.replace("LATE", late), Path("train.py")
    edit = SourceEdit({path: source.encode()}, {path: source.replace(*change).encode()})

    assert edit.line_not_run({path: set(range(10))}) == ((path, 10) if could_matter else None)
    assert edit.keeps_values == (change == DELETE)


@pytest.fixture
def patched(tmp_path):
    project = Project([tmp_path])
    for name in ("a.py", "real.py"):
        (tmp_path / name).write_text("f()\n")
    (tmp_path / "a.py").chmod(0o751)
    (tmp_path / "b.py").symlink_to("real.py")
    files = [project.file(name) for name in ("a.py", "b.py")]
    return project.with_changes([file.insert_after(file.tree.body[0], "g()") for file in files])


def test_a_patch_keeps_modes_and_links(tmp_path, patched):
    apply_edits(edit_of(patched))

    assert [(tmp_path / name).read_text() for name in sorted(os.listdir(tmp_path))] == ["f()\ng()\n"] * 3
    assert (tmp_path / "a.py").stat().st_mode & 0o777 == 0o751 and (tmp_path / "b.py").is_symlink()


def test_one_file_that_has_changed_since_stops_the_whole_patch(tmp_path, patched):
    (tmp_path / "b.py").write_text("h()\n")

    with pytest.raises(OomwiseError, match=r"real\.py has changed since it was run\. Nothing was written"):
        apply_edits(edit_of(patched))

    assert [(tmp_path / name).read_text() for name in sorted(os.listdir(tmp_path))] == ["f()\n", "h()\n", "h()\n"]


def test_a_loss_that_is_printed_like_a_time_is_still_compared():
    variation = Variation(first := ["0.6931", "1.204"], ["0.6931", "13.25"])

    assert variation.hide(["0.6931", "1.377"]) == variation.hide(first) != variation.hide(["0.6932", "1.204"])


def written(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    return Run(Report(), {}, [], files={Path("file"): lines_of(tmp_path / "file")})


@pytest.mark.parametrize(
    "make",
    [
        lambda time, rows: gzip.compress(rows, mtime=time),
        lambda time, rows: b"# made %d\n%b" % (time, rows),
        lambda time, rows: b"# made %d\n%b%b" % (time, rows, (b"x" * 999 + b"\n") * 17_000),
        lambda time, rows: b"\0%d%b%b" % (time, bytes(999), rows),
    ],
    ids=["gzip", "text", "large text", "binary"],
)
def test_a_time_in_a_file_hides_neither_its_rows_nor_their_order(tmp_path, make):
    first, again, same = (written(tmp_path, make(time, b"cat\ndog\n")) for time in (1, 2, 3))

    assert difference_between(first, same, again).changed_file is None
    assert difference_between(first, written(tmp_path, make(3, b"dog\ncat\n")), again).changed_file == Path("file")
