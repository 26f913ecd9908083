"""Each call runs in a process of its own, forked or fresh."""

import dataclasses
import importlib
import logging
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import optuna
import psutil
import pytest
import torch
from harness import with_prelude

import oomwise

both_ways = pytest.mark.parametrize("fresh", [False, True])
optuna.logging.set_verbosity(optuna.logging.ERROR)


@both_ways
def test_results_errors_output_and_random_state_come_back(fresh, capsys):
    @dataclasses.dataclass
    class Score:
        value: float

    class Diverged(Exception):
        def __init__(self, step, loss):
            super().__init__(f"{loss} at {step}")
            self.step = step

    kept = []

    def work(scale, fail=False):
        kept.append(1)
        print("training", file=sys.stderr if fail else sys.stdout)
        if fail:
            raise Diverged(7, "nan")
        return Score(scale * random.random()), torch.rand(2), os.getpid()

    def draws(function):
        random.seed(0), torch.manual_seed(0)
        return [(score, values.tolist()) for score, values, _ in (function(2), function(3))]

    call = oomwise.isolated(work, fresh=fresh)
    assert draws(call) == draws(work) and call(1)[2] != os.getpid() and len(kept) == 2
    with pytest.raises(Diverged, match="nan at 7") as raised:
        call(1, fail=True)
    assert raised.value.step == 7 and "in work" in str(raised.value.__cause__)
    assert capsys.readouterr() == ("training\n" * 5, "training\n")


def objective(trial):
    assert isinstance(trial, optuna.Trial)
    x = trial.suggest_float("x", -1, 1) + len(trial.suggest_categorical("word", ["a", "bb"]))
    trial.set_user_attr("seen", [trial.number, sorted(trial.params), trial.study.direction.name])
    for step in range(3):
        trial.report(x, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    if trial.number == 7:
        trial.study.stop()
    return x


def search(function, **options):
    pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner, storage=options.pop("storage", None)
    )
    study.optimize(function, **options)
    return [(one.state, one.params, one.value, one.user_attrs, one.intermediate_values) for one in study.trials]


@pytest.mark.variant
@both_ways
@pytest.mark.parametrize("has_database", [False, True])
def test_a_study_is_the_same_as_without(fresh, has_database, tmp_path):
    storage = f"sqlite:///{tmp_path}/study.db" if has_database else None

    found = search(oomwise.isolated(objective, fresh=fresh), n_trials=9, storage=storage)

    assert found == search(objective, n_trials=9)
    assert {state.name for state, *_ in found} == {"COMPLETE", "PRUNED"}


def test_a_trial_in_a_closure_and_several_jobs():
    def indirect(trial):
        return oomwise.isolated(lambda: objective(trial))()

    trials = search(indirect, n_trials=6, n_jobs=3)

    assert [attributes["seen"] for _, _, _, attributes, _ in trials] == [
        [n, ["word", "x"], "MINIMIZE"] for n in range(6)
    ]


@pytest.mark.variant
@both_ways
@pytest.mark.parametrize(
    ("work", "error", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "TrialOutOfMemory", "killed by SIGKILL"),
        (lambda: torch.empty(2**50), "TrialOutOfMemory", "ran out of memory; host-alloc-failed"),
        (lambda: os._exit(3), "OomwiseError", "exited with code 3"),
        (lambda: threading.Lock(), "OomwiseError", "cannot leave the trial's process"),
    ],
)
def test_each_ending_is_named(fresh, work, error, message):
    with pytest.raises(oomwise.OomwiseError, match=message) as raised:
        oomwise.isolated(work, fresh=fresh)()

    assert type(raised.value).__name__ == error


@pytest.mark.parametrize(
    ("killer", "message", "confidences"),
    [
        ("kernel-oom", "killed by the kernel's OOM killer", ["measured"]),
        ("probable-kernel-oom", "killed by SIGKILL, probably from the kernel's OOM killer", ["possible"]),
        ("other", "killed by SIGKILL( at [^;]*)?$", []),
    ],
)
def test_a_kill_is_blamed_on_memory_no_more_surely_than_the_system_does(monkeypatch, killer, message, confidences):
    monkeypatch.setattr("oomwise.supervise.kill_reasons.KillDetector.identify", lambda *_: killer)

    with pytest.raises(oomwise.TrialOutOfMemory, match=message) as raised:
        oomwise.isolated(lambda: os.kill(os.getpid(), signal.SIGKILL))()

    assert [finding.confidence for finding in raised.value.report.findings] == confidences


@pytest.mark.variant(after=1)
@both_ways
def test_a_study_goes_on_past_a_trial_that_leaks_to_its_death(project, fresh):
    script = with_prelude("""
        import optuna, oomwise, psutil
        torch.set_num_threads(2)
        torch.ones(2000, 2000) @ torch.ones(2000, 2000)  # a plain fork would hang from here on
        kept = []
        def objective(trial):
            loader = torch.utils.data.DataLoader(range(2), num_workers=1)
            assert (torch.ones(500, 500) @ torch.ones(500, 500)).sum() and len(list(loader)) == 2
            with oomwise.simulated_gpu("200MiB"):
                for step in range(40 if trial.number == 1 else 2):
                    train_step()
                    kept.append(torch.ones(2**21, device="cuda"))
            return len(kept)
        study = optuna.create_study()
        study.optimize(oomwise.isolated(objective, fresh=FRESH), n_trials=3, catch=oomwise.TrialOutOfMemory)
        trials = [one for one in psutil.Process().children(True) if "oomwise" not in " ".join(one.cmdline())]
        print([trial.value for trial in study.trials], len(kept), trials)
    """).replace("FRESH", str(fresh))

    done = project.call([sys.executable, project.write(script)])

    assert done.stdout == "[2.0, None, 2.0] 0 []\n", done.stderr
    assert "TrialOutOfMemory: the trial ran out of memory; leak at train.py:" in done.stderr and "`kept`" in done.stderr


@pytest.mark.variant(after=1)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@both_ways
def test_no_orphan_is_left(project, fresh, number):
    script = f"""
        import oomwise, time
        oomwise.isolated(lambda: (print(flush=True), time.sleep(99)), fresh={fresh})()
    """
    with project.start([sys.executable, project.write(script)]) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children(recursive=True)

        parent.send_signal(number)

        parent.communicate(timeout=30)  # the pipes close only when every process that has them is gone
    time.sleep(0.1)
    assert children and not any(one.is_running() and one.status() != "zombie" for one in children)


@both_ways
def test_settings_and_logging_reach_the_trial(fresh, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])

    def work():
        logging.getLogger("training").warning("epoch %d", 1)
        return torch.ones(1).dtype, torch.are_deterministic_algorithms_enabled()

    torch.set_default_dtype(torch.float64), torch.use_deterministic_algorithms(True)
    try:
        assert oomwise.isolated(work, fresh=fresh)() == (torch.float64, True)
    finally:
        torch.set_default_dtype(torch.float32), torch.use_deterministic_algorithms(False)
    assert capsys.readouterr().err == "epoch 1\n"


def test_the_parents_open_file_and_pool_work_in_a_fork(tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # with more, an older torch cannot be forked
    with open(tmp_path / "results", "w") as file, ThreadPoolExecutor(1) as pool:
        print(pool.submit(str, "header").result(), file=file)
        for row in range(2):
            oomwise.isolated(lambda value: print(pool.submit(str, value).result(10), file=file))(row)

    assert (tmp_path / "results").read_text().split() == ["header", "0", "1"]


def test_what_a_trial_imports_is_there_for_the_next():
    def is_first():
        was_there = "torch.utils.benchmark" in sys.modules
        importlib.import_module("torch.utils.benchmark")
        return not was_there

    assert [oomwise.isolated(is_first)() for _ in range(2)] == [True, False]
