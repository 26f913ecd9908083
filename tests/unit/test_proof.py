"""What `oomwise fix` concludes from the results of two runs, and how it writes a patch."""

import math
import os

import pytest

from oomwise import OomwiseError, Report
from oomwise.diagnose.fixes import ROUNDING, Edit
from oomwise.evidence.fingerprints import StepResult
from oomwise.fix.apply import apply_edits
from oomwise.fix.output import last_error, printed_results
from oomwise.fix.proof import Prover
from oomwise.fix.runs import Run
from oomwise.source.project import Project

EXACT = Edit("", changes_results=False)
RISKY = Edit("", changes_results=True, reason="why")
ROUNDS = Edit("", changes_results=True, reason=ROUNDING)
DISCARDS = Edit("", changes_results=True, reason="why", discards_data=True)


def run(*losses, output=("score 0.5",), died=False, checksum=None):
    steps = [StepResult([loss], checksum or hash(repr(loss)), [loss]) for loss in losses]
    return Run(Report(out_of_memory=died), {0: steps}, list(output))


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
        # It died, so the rest has no reference.
        (run(1, died=True), None, run(1, 2, output=["score 0.5", "done"]), EXACT, "verified"),
        (run(1, died=True), None, run(1, 2), RISKY, "unverified"),
        (run(died=True), None, run(1, 2), EXACT, "unverified"),
        (run(output=[]), None, run(output=[]), EXACT, "unverified"),
    ],
)
def test_the_status(original, again, edited, remedy, status):
    assert Prover(original, False, lambda _: again).prove(edited, [remedy]).status == status


def test_on_a_simulated_gpu_the_reference_has_no_cap():
    prover = Prover(run(died=True), True, lambda is_capped: None if is_capped else run(1, 2))

    assert prover.prove(run(1, 2), [RISKY])[1:] == (
        "Losses and weights are identical over 2 steps, and so is the output.",
        2,
    )


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("12:01:59 loss 0.5 (3.2s)", "12:02:07 loss 0.5 (14 ms)", True),
        ("{'train_runtime': '1.6', 'loss': 2}", "{'train_runtime': '1.9', 'loss': 2}", True),
        ("peak 1.2 GiB\r\n 5%|#| 1/20\n", "peak 0.4 GiB\n", True),
        ("peak GPU memory (MB): 126.0, allocated 9", "peak GPU memory (MB): 6.2, allocated 3", True),
        ("tensor(0.5, device='cuda:0',\n       grad_fn=<DivBackward0>)", "tensor(0.5)", True),
        ("loss 0.5", "loss 0.6", False),
        ("beta 0.5", "beta 0.6", False),
        ("kept 40 samples", "kept 1 samples", False),
    ],
)
def test_times_and_memory_figures_are_no_results(one, other, is_same):
    assert (printed_results(one, "") == printed_results(other, "")) == is_same


def test_standard_error_gives_logged_metrics_and_the_first_error():
    stderr = "INFO auc 0.91\na.py:3: UserWarning: 1.5\nTraceback (most recent call last):\nKeyError: 1\nChildError: 2\n"

    assert (printed_results("", stderr), last_error(stderr)) == (["INFO auc 0.91"], "KeyError: 1")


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
    apply_edits(patched)

    assert [(tmp_path / name).read_text() for name in sorted(os.listdir(tmp_path))] == ["f()\ng()\n"] * 3
    assert (tmp_path / "a.py").stat().st_mode & 0o777 == 0o751 and (tmp_path / "b.py").is_symlink()


def test_one_file_that_has_changed_since_stops_the_whole_patch(tmp_path, patched):
    (tmp_path / "b.py").write_text("h()\n")

    with pytest.raises(OomwiseError, match=r"b\.py has changed since it was run\. Nothing was written"):
        apply_edits(patched)

    assert [(tmp_path / name).read_text() for name in sorted(os.listdir(tmp_path))] == ["f()\n", "h()\n", "h()\n"]
