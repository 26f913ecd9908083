import pytest
from cause_evidence import Run, code, found, mib, noted, site
from log_samples import causes, steps

from oomwise._base.devices import HOST


def loading(private, resident=1000, dataset=500, floor=100, kind="list", **options):
    run = Run(HOST, floor).train()
    filled = site("self.rows = read()", accumulates=False)
    rows = run.holder(dataset, "data.rows", kind, python_bytes=mib(dataset), site=filled)
    return run.workers([(resident, private)], count=2, dataset=[rows], **options).explain()


@pytest.mark.parametrize(
    ("private", "options", "copied"),
    [
        # Each of the two workers copies 8 MiB of the interpreter, whatever the dataset.
        (40, {}, 80),
        (39.9, {}, None),
        (58, {"floor": 900}, 116),
        (57, {"floor": 900}, None),
        (140, {"resident": 1100}, 80),
        (139, {"resident": 1100}, None),
        (140, {"resident": 1100, "forked": False}, 280),
        (900, {"dataset": 40}, 80),
        (900, {"dataset": 39}, None),
    ],
)
def test_workers_that_copy_the_dataset(private, options, copied):
    assert found(loading(private, **options)) == [("worker-copy-on-write", copied, "data.rows")] * bool(copied)


@pytest.mark.parametrize(("dataset", "is_noted"), [(16, True), (15, False)])
def test_a_dataset_that_is_not_yet_copied_is_a_note(dataset, is_noted):
    assert noted(loading(0, dataset=dataset), "2 workers can copy") == is_noted


@pytest.mark.parametrize(("kind", "can_protect"), [("list", True), ("dict", False)])
def test_the_fix_shares_the_records(kind, can_protect):
    (finding,) = loading(100, kind=kind).findings
    assert code(finding) == "self.rows = oomwise.share(self.rows)\nimport oomwise"
    assert ("--protect" in finding.fix) == can_protect


@pytest.mark.parametrize(
    ("step", "error", "expected"),
    [
        (200, "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", ["worker-copy-on-write"]),
        (199, "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", []),
        (200, "Killed", ["leak"]),
    ],
)
def test_a_log_in_which_a_worker_is_killed_late(step, error, expected):
    assert causes(f"{steps(step - 2, step)}{error}\n") == ["host-killed", *expected]
