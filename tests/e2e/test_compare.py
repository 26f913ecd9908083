import json
import shutil

import pytest
import traces
from generated_recordings import GIB, Node
from harness import MIB, with_prelude

LOOP = with_prelude("""
    kept = []
    for step in range(50):
        kept.append(torch.full((2**19,), train_step().item()))
    """)


def compare(project, before, after):
    done = project.oomwise("compare", "--json", before, after)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_it_shows_that_a_fix_worked(project):
    before, after = project.run(LOOP), project.run(LOOP.replace("2**19", "1"))

    changes = compare(project, before.folder, after.folder)
    text = project.oomwise("compare", before.folder, after.folder).stdout

    host = changes["devices"]["cpu"]
    for figure in (host["peak"], host["floor"], host["holders"]["kept"], host["roles"]["other"]):
        assert figure["change"] == pytest.approx(-100 * MIB, rel=0.15)
    assert (
        host["growth_per_step"]["before"] == pytest.approx(2 * MIB, rel=0.1)
        and host["roles"]["parameters"]["change"] == 0
    )
    assert [one["cause"] for one in changes["findings"]["gone"]] == ["leak"] and not changes["findings"]["new"]
    assert text.startswith("oomwise: the peak fell by") and "holder: kept" in text and "gone     leak" in text


@pytest.mark.parametrize("stop", ["    if step == 11: break\n", "    if step == 1: typo\n"])
@pytest.mark.variant
def test_a_run_that_stops_early_proves_no_fix(project, stop):
    before = project.run(LOOP)
    after = project.run(LOOP.rstrip() + "\n" + stop, expect=int("typo" in stop))

    changes = compare(project, before.folder, after.folder)

    assert changes["findings"]["gone"] == [] and "against 50 before" in changes["doubt"]
    assert project.oomwise("compare", before.folder, after.folder).stdout.startswith("oomwise: cannot tell")


@pytest.mark.variant
def test_of_two_tries_in_one_folder_the_latest_counts(project):
    project.write(LOOP + "torch.empty(2**42)", "train.py")
    project.oomwise("run", "--out", "before", "train.py")
    shutil.copytree(project.folder / "before", project.folder / "after")
    project.write(LOOP.replace("2**19", "1"), "train.py")
    project.oomwise("run", "--out", "after", "train.py")

    changes = compare(project, "before", "after")

    assert (changes["before"]["out_of_memory"], changes["after"]["out_of_memory"]) == (True, False)
    assert "leak" in [one["cause"] for one in changes["findings"]["gone"]] and not changes["findings"]["remaining"]
    assert changes["devices"]["cpu"]["floor"]["change"] == pytest.approx(-100 * MIB, rel=0.15)


def test_a_container_and_its_items_are_one_holder(project):
    for name, holder in (("old", "bank[*]"), ("new", "bank")):
        node = Node(project.folder / name, name)
        node.rank(None, leak=64 * MIB, device="cuda:0", holder=holder)
        node.end()

    holders = compare(project, "old", "new")["devices"]["0"]["holders"]

    assert list(holders) == ["bank"] and holders["bank"]["change"] == 0


def test_nodes_and_cards_may_differ_and_names_stay_text(project):
    for name, device, leak in (("old", "cuda:0", 0), ("new", "cuda:3", 64 * MIB)):
        node = Node(project.folder / name, name)
        node.rank(None, leak=leak, device=device, holder="[red]cache\x1b[2J")
        node.end()

    changes, text = compare(project, "old", "new"), project.oomwise("compare", "old", "new").stdout

    assert changes["devices"]["3"]["growth_per_step"] == {"before": 0, "after": 64 * MIB, "change": 64 * MIB}
    assert changes["devices"]["cpu"]["floor"] == {"before": None, "after": None, "change": None}
    assert changes["devices"]["cpu"]["peak"]["before"] == 4 * GIB
    assert "the peak rose by" in text and "holder: [red]cache\\x1b[2J" in text
    assert "about the same" in project.oomwise("compare", "new", "new").stdout.splitlines()[0]


def test_snapshots_compare_by_line(project):
    for name, size_mib in (("before", 200), ("after", 50)):
        job = traces.Job()
        job.at(5).new(size_mib)
        job.step()
        traces.dump(project.folder, job.snapshot(), name)

    device = compare(project, "before", "after")["devices"]["0"]

    assert device["peak"]["change"] == device["holders"]["work/train.py:5"]["change"] == -150 * MIB


@pytest.mark.parametrize(
    ("after", "words"), [("log", "is a log"), ("gone", "does not exist"), ("card", "no device in")]
)
def test_what_cannot_be_compared_gets_one_line(project, after, words):
    Node(project.folder / "run").end()
    project.write("MemoryError", "log")
    traces.dump(project.folder, traces.fragmented().snapshot(), "card")

    done = project.oomwise("compare", "run", after)

    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and words in done.stderr
