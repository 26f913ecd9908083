"""Jobs too large to run here, from their records."""

import random

import pytest
from generated_recordings import GIB, MIB, START, Node, raises, runs_out
from hypothesis import given
from hypothesis import strategies as st

import oomwise
from oomwise._base.wording import describe_ranks
from oomwise.evidence import reader, records


def cluster(folder, nodes, per_node, leaking=(), steps=20):
    launches = [Node(folder, f"node{index}") for index in range(nodes)]
    ranks = [
        launches[rank // per_node].rank(rank, steps, leak=32 * MIB * (rank in leaking))
        for rank in range(nodes * per_node)
    ]
    return launches, ranks


@pytest.mark.parametrize(
    ("leaking", "rank", "node", "words"),
    [([5], 5, "node1", None), ([4, 5, 6], None, "node1", "Ranks 4-6 have"), (range(8), None, None, "All 8 ranks")],
)
def test_a_fault_is_one_finding_that_names_whoever_has_it(tmp_path, leaking, rank, node, words):
    for launch in cluster(tmp_path, 2, 4, leaking)[0]:
        launch.end()

    report = oomwise.explain(tmp_path)

    [finding] = report.findings
    assert (finding.rank, finding.ranks, finding.node) == (rank, list(leaking), node)
    assert finding.bytes == pytest.approx(19 * 32 * MIB, rel=0.1)  # each has a GPU of its own
    assert words is None or words in finding.evidence[-1]
    assert set(report.devices) == {"node0:0", "node1:0"} and report.notes == []


@pytest.mark.parametrize("seed", range(5))
def test_the_first_to_fail_is_told_whatever_the_order_of_files_and_with_clocks_that_differ(tmp_path, seed):
    generator = random.Random(seed)
    launches, ranks = cluster(tmp_path, 4, 2)
    first, second = generator.sample(range(8), 2)
    for rank, append in enumerate(ranks):
        if rank in (first, second):
            append(*runs_out(25 if rank == first else 27))
        elif generator.random() < 0.5:
            append(raises("DistBackendError", 25 + generator.uniform(-2, 600)))
    for launch in launches:
        launch.end(700, exit_code=1)

    report = oomwise.explain(tmp_path)

    assert report.first_failure == {"rank": first, "node": f"node{first // 2}", "out_of_memory": True}
    assert f"So did rank {second}." in report.outcome
    assert [(one.cause, one.ranks) for one in report.findings] == [("device-full", sorted([first, second]))]


def test_an_error_that_is_not_about_memory_is_no_finding(tmp_path):
    launches, ranks = cluster(tmp_path, 2, 1)
    ranks[0](raises("RuntimeError", 25.2))
    ranks[1](raises("ValueError", 25))
    for launch in launches:
        launch.end(exit_code=1)

    report = oomwise.explain(tmp_path)

    assert (report.findings, report.out_of_memory) == ([], False)
    assert "failed with ValueError" in report.outcome
    assert "Rank 1 on node1 failed first: it raised ValueError, if the nodes' clocks agree." in report.outcome


def test_the_kernels_victim_is_told_from_a_straggler_that_the_launcher_killed(tmp_path):
    [launch], ranks = cluster(tmp_path, 1, 4)
    ranks[0](raises("RuntimeError", 24.95))
    for pid, code, after_s in ((100, 1, 25), (102, -9, 25), (101, -15, 26), (103, -9, 55)):
        launch.casualty(pid, code, after_s)
    launch.rank(None, steps=0, after_s=55, pid=1)(raises("ChildFailedError", 55.5, steps=0))
    launch.end(56, exit_code=1, killer="kernel-oom")

    report = oomwise.explain(tmp_path)

    assert [(one.cause, one.rank) for one in report.findings] == [("host-killed", 2)]
    assert "Rank 2 failed first: it was killed. Ranks 0, 1, 3 died after it." in report.outcome


@pytest.mark.parametrize("is_kill", [False, True])
def test_a_restart_that_finishes_keeps_the_death_before_it(tmp_path, is_kill):
    [launch], ranks = cluster(tmp_path, 1, 2)
    if not is_kill:
        ranks[1](*runs_out(25))
    launch.casualty(101, -9 if is_kill else 1, 27)
    for rank in range(2):
        launch.rank(rank, steps=30, after_s=40, pid=200 + rank)(raises(None, 72, steps=30))
    launch.end(80, killer="kernel-oom" if is_kill else None)

    report = oomwise.explain(tmp_path)

    assert "finished after 30 steps" in report.outcome and "Attempt 1 of 2 ran out of memory. Rank 1" in report.outcome
    assert [(one.cause, one.rank) for one in report.findings] == [("host-killed" if is_kill else "device-full", 1)]


def test_a_child_that_inherits_a_rank_is_no_restart(tmp_path):
    [launch], _ = cluster(tmp_path, 1, 2)
    launch.rank(0, steps=2, after_s=5, pid=300)
    launch.end()

    assert oomwise.explain(tmp_path).notes == []


def test_a_note_from_every_rank_is_given_once(tmp_path):
    launches, ranks = cluster(tmp_path, 2, 8)
    for rank, append in enumerate(ranks):
        append(records.Rescue(3, rank + 2, 2, 0, 0))
    for launch in launches:
        launch.end()

    [note] = oomwise.explain(tmp_path).notes

    assert "rescued" in note and "15 more notes like it" in note


def test_thinning_a_large_recording_keeps_its_verdict_and_its_records(tmp_path, monkeypatch):
    launches, ranks = cluster(tmp_path, 3, 8, leaking=[7], steps=200)
    spike = records.StepBlock(
        201, 201, 201, START + 203, {"cuda:0": records.Usage(GIB, GIB, 9 * GIB, 9 * GIB)}, notable=True
    )
    usual = {"cuda:0": records.Usage(GIB, GIB, GIB, GIB)}
    ranks[20](spike, *(records.StepBlock(step, step, step, START + step + 2, usual) for step in range(202, 240)))
    for launch in launches:
        launch.end(300)
    whole = oomwise.explain(tmp_path)

    monkeypatch.setattr(reader, "_MOST_BYTES_READ_WHOLE", 100_000)
    monkeypatch.setattr(reader, "_BYTES_READ_THINNED", 100_000)
    thinned = oomwise.explain(tmp_path)

    assert "The recording is large" in thinned.notes[0] and thinned.devices == whole.devices
    assert [(one.holder, one.rank) for one in thinned.findings] == [("kept", 7)]
    assert thinned.findings[0].bytes == pytest.approx(whole.findings[0].bytes, rel=0.05)


@given(st.sets(st.integers(0, 40), min_size=1))
def test_a_list_of_ranks_accounts_for_each(ranks):
    listed, _, more = describe_ranks(ranks).partition(" ")[2].partition(" and ")
    spans = [list(map(int, run.split("-"))) for run in listed.split(", ")]
    named = [rank for span in spans for rank in range(span[0], span[-1] + 1)]

    assert named == sorted(ranks)[: len(named)] and len(named) + int(more.removesuffix(" more") or 0) == len(ranks)
