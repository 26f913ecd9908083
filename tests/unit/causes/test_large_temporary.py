import pytest
from cause_evidence import Run, found, names

from oomwise.evidence.records import Anatomy

DISTANCES = "nearest = (a[:, None] - b).square().sum(-1)"


def dies_in(statement, unheld=6000, request=200, phase="forward", **fields):
    run = Run()
    parts = [run.part(9800 - unheld, holder="history")]
    anatomy = Anatomy(0, "failure", phase, run.level(9800), "train.py:7", parts=parts, statement=statement, **fields)
    return run.add(anatomy).fails(request, phase=phase).explain()


@pytest.mark.parametrize(
    ("statement", "fields", "is_found"),
    [
        (DISTANCES, {"unheld": 3500}, True),
        (DISTANCES, {"unheld": 3499}, False),
        (DISTANCES, {"phase": "backward"}, False),
        ("y = a @ b", {}, False),
        ("loss = cross_entropy(logits.float(), labels)", {}, False),
        (None, {}, False),
    ],
)
def test_what_no_variable_holds_is_between_two_operations(statement, fields, is_found):
    assert ("large-temporary" in names(dies_in(statement, **fields))) == is_found


@pytest.mark.parametrize(("request_mib", "is_found"), [(6000, True), (7000, False)])
def test_a_whole_copy_of_which_a_slice_is_kept(request_mib, is_found):
    report = dies_in("last = history.clone()[:, -1]", unheld=3800 if is_found else 100, request=request_mib)
    assert (found(report)[0] == ("large-temporary", request_mib, None)) == is_found
    assert ("Take the slice first" in report.findings[0].fix) == is_found


def test_one_hot_has_advice_of_its_own():
    assert "scatter_" in dies_in("y = one_hot(labels, 9000).float()").findings[0].fix


def test_what_an_older_torch_hides_in_a_graph_is_no_temporary():
    (finding,) = dies_in(DISTANCES, hides_activations=True).findings

    assert finding.cause == "device-full" and finding.evidence[0].startswith("What it held: activations and temp")
    assert "Recompute" in finding.fix
