"""What a rehearsed resume adds to `fit`'s answer."""

import pytest

from oomwise.diagnose.fit.other_runs import add_resume
from oomwise.diagnose.verdicts.fit import explain_rehearsal
from oomwise.evidence.cards import Card
from oomwise.evidence.rehearsal import Rehearsal, Request

MIB = 2**20
CARD = Card("card", 1000 * MIB)


def rehearsal(sizes_mib, events):
    return Rehearsal([Request(size * MIB, "parameters", "load", 1) for size in sizes_mib], events, steps=1)


@pytest.mark.parametrize(
    ("resumed", "causes"),
    [
        (rehearsal([400, 400], [1, 2, -2]), []),
        (rehearsal([600, 600], [1, 2, -2]), ["resume-peak"]),
        (rehearsal([600, 40, 600], [1, -1, 2, 3]), ["fragmentation"]),
    ],
)
def test_a_resume_that_fails_gets_the_cause_that_its_replay_shows(resumed, causes):
    report = explain_rehearsal(rehearsal([600], [1]), "train.py", CARD, 0)

    add_resume(report, lambda: resumed, CARD, 0)

    assert ([finding.cause for finding in report.findings], report.out_of_memory) == (causes, bool(causes))
    assert report.devices["0"]["resumed_reserved"] >= 800 * MIB
