import pytest
from cause_evidence import Run, code, found, names, noted, site
from log_samples import BACKWARD, causes, message

from oomwise.evidence.records import TrialStart

REPLACED = {"type": "Net", "length": None, "site": site("kept = model", accumulates=False)}


def sweep(sizes, floor=100, **fields):
    """Each size is what the holder has as a trial starts."""
    run = Run()
    for number, size in enumerate(sizes, 1):
        run.floor = floor + size
        holder = run.holder(size, **{"length": len(set(sizes[:number])), **fields})
        run.add(TrialStart(number, run.step)).search(holder, trigger="trial").train(3)
    return run


@pytest.mark.parametrize(
    ("sizes", "fields", "is_found"),
    [
        ([0, 32, 64], {}, True),
        ([0, 32, 63], {}, False),
        ([0, 64], {}, False),
        ([0, 16, 32, 48, 64], REPLACED, True),
        ([0, 16, 32, 64], REPLACED, False),
        # A search that keeps its best few stops growing.
        ([0, 32, 64, 64], {}, True),
        ([0, 32, 64, 64, 64], {}, False),
    ],
)
def test_what_each_trial_leaves(sizes, fields, is_found):
    assert found(sweep(sizes, **fields).explain()) == [("trial-leak", 64, "kept")] * is_found


@pytest.mark.parametrize(("size", "is_noted"), [(16, True), (15, False)])
def test_a_small_one_is_a_note(size, is_noted):
    assert noted(sweep([0, 8, size]).explain(), "from earlier trials") == is_noted


@pytest.mark.parametrize(("size", "expected"), [(100, ["trial-leak"]), (99, ["device-full"])])
def test_one_trial_is_enough_to_explain_a_death(size, expected):
    assert names(sweep([0, size], floor=800).fails().explain()) == expected


@pytest.mark.parametrize(
    ("fields", "last_line"),
    [
        ({}, "kept.clear()"),
        ({"graph_nodes": 9, "graph_roots": "scalars"}, "kept.append(x.detach())"),
        ({"item_kind": "model", "site": site(read=True)}, "kept.append(x.cpu())"),
        ({"heavy_fields": [".model"]}, "for entry in kept: entry.model = None"),
        ({"heavy_fields": ["['{a}']"], "type": "dict"}, "for entry in kept.values(): entry['{a}'] = None"),
    ],
)
def test_the_fix_suits_the_holder(fields, last_line):
    assert code(sweep([0, 32, 64], **fields).explain().findings[0]).splitlines()[-1] == last_line


@pytest.mark.parametrize(
    ("fields", "expected"), [({}, True), ({"site": site(read=True)}, False), ({"path": "main(): kept"}, False)]
)
def test_isolation_is_offered_only_where_nothing_would_be_lost(fields, expected):
    assert ("oomwise.isolated" in sweep([0, 32, 64], **fields).explain().findings[0].fix) == expected


@pytest.mark.parametrize(
    ("before", "error", "expected"),
    [
        ("Fold 2\n", message(), ["device-full", "trial-leak"]),
        ("Fold 1\n", message(), ["device-full"]),
        ("Trial 0 finished with value: 0.5\n", message(), ["device-full", "trial-leak"]),
        ("Fold 2\n", message(request=30), ["oversized-request"]),
    ],
)
def test_a_log_that_fails_after_the_first_trial(before, error, expected):
    assert causes(before + BACKWARD + error) == expected
