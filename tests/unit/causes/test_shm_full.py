import pytest
from cause_evidence import Run, mib, names
from log_samples import explain

from oomwise._base.devices import SHARED_MEMORY


@pytest.mark.parametrize(
    ("used", "exit_code", "signal", "is_found"),
    [
        ([90], 1, None, True),
        ([89], 1, None, False),
        ([90, 0, 0], 1, None, True),
        ([90, 0, 0, 0], 1, None, False),
        ([90], 135, "SIGBUS", True),
        ([90], 143, "SIGTERM", False),
        ([90], 0, None, False),
    ],
)
def test_a_job_that_fails_while_it_is_nearly_full(used, exit_code, signal, is_found):
    run = Run().train()
    for size in used:
        run.sample(1000, shm_used=mib(size), shm_capacity=mib(100))
    findings = run.ends(exit_code, signal).explain().findings
    assert [(one.cause, one.where, one.confidence) for one in findings] == [("shm-full", "shm", "likely")] * is_found


def test_a_recorded_failure_there_is_not_blamed_on_waste_elsewhere():
    assert names(Run().grow(1000).fails(device=SHARED_MEMORY).explain()) == ["shm-full", "leak"]


@pytest.mark.parametrize(
    ("error", "confidence"),
    [
        ("RuntimeError: unable to write to file </torch_7_1>: No space left on device (28)", "measured"),
        ("NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9637892 bytes", "measured"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", "likely"),
        ("OSError: [Errno 28] No space left on device: 'out/model.pt'", None),
    ],
)
def test_a_log(error, confidence):
    findings = explain(f"{error}\n").findings
    assert [(one.cause, one.confidence) for one in findings] == [("shm-full", confidence)] * bool(confidence)
    assert all("--shm-size" in one.fix for one in findings)
