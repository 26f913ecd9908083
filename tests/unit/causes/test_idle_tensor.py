import pytest
from cause_evidence import SIDES, Run, code, found, names

from oomwise.evidence import records as r


@pytest.mark.parametrize(("size", "is_found"), SIDES)
def test_dead_variables_add_up_and_one_line_deletes_them_all(size, is_found):
    run, dead = Run(), [r.DeadVariable(f"main(): {name}", "train.py:5") for name in ("outputs", "logits")]
    parts = (
        run.part(size - 400, holder="main(): outputs", need="dead"),
        run.part(400, holder="main(): logits", need="dead"),
    )
    report = run.dies_with(*parts, dead=dead).explain()
    assert found(report)[:-1] == [("idle-tensor", size, "main(): outputs")] * is_found
    assert ("del outputs, logits" in report.findings[0].fix) == is_found


def test_what_the_step_only_seems_not_to_read_is_likely_and_says_how_to_find_out():
    finding = (run := Run()).dies_with(run.part(6000, holder="held_out", need="unread")).explain().findings[0]
    assert (finding.cause, finding.confidence, code(finding)) == ("idle-tensor", "likely", "")
    assert "set `held_out` to None" in finding.evidence[0]


@pytest.mark.parametrize(
    ("peak", "size", "need", "expected"),
    [
        (9500, 1900, "dead", ["idle-tensor"]),
        (9500, 1899, "dead", ["device-full"]),
        (9500, 5000, "unread", ["device-full"]),
        (9100, 5000, "dead", []),
    ],
)
def test_a_job_that_survives_is_told_only_near_its_limit_and_only_what_is_certain(peak, size, need, expected):
    run = Run().train(needs=peak - 100)
    parts = [run.part(size, holder="outputs", need=need)]
    assert names(run.add(r.Anatomy(1, "peak", "backward", run.level(peak), parts=parts)).explain()) == expected


def test_a_leak_keeps_its_name_although_nothing_reads_the_list():
    run = Run().grow(6000)
    assert names(run.dies_with(run.part(6000, holder="kept", need="dead")).explain()) == ["leak"]
