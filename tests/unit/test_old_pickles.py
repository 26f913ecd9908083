"""What users saved with an earlier release still loads. tests/pickles/make.py wrote the files, run with 95a335e."""

import importlib
import pickle
import sys

import pytest
import torch
from harness import ROOT

import oomwise
from oomwise import _old_pickles
from oomwise.frameworks.common.protection_state import ProtectionState

FOLDER = ROOT / "tests" / "pickles" / "95a335e"


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def as_plain(records):
    return [(record["text"], record["ids"].tolist()) for record in records]


def test_shared_records():
    records = load("shared_list")

    assert as_plain(records) == as_plain(pickle.loads(pickle.dumps(records))) == [("a b", [0, 1, 2]), ("c", [0])]
    assert dict(load("shared_dict")) == {"cat": 0, ("dog", 2): [1]}


def test_they_load_in_a_process_that_has_not_imported_oomwise(project):
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['cat'], 'torch' in sys.modules)"

    done = project.call([sys.executable, "-c", script, FOLDER / "shared_dict.pickle"])

    assert done.stdout == "0 False\n", done.stderr


@pytest.mark.needs(torch="2.13")  # the DataLoader's own pickle
def test_a_loader_gives_the_same_batches():
    saved = load("loader")

    assert isinstance(saved["loader"].batch_sampler, oomwise.BudgetSampler)
    assert saved["loader"].batch_sampler.state_dict() == saved["state"]
    assert [batch.tolist() for batch in saved["loader"]] == saved["batches"]


def test_errors_keep_their_types():
    errors, out_of_memory = load("errors"), load("trial_out_of_memory")

    assert all(isinstance(error, oomwise.OomwiseError) for error in errors)
    assert list(map(isinstance, errors[1:], (TypeError, FileNotFoundError, OSError))) == [True] * 3
    assert type(out_of_memory) is oomwise.TrialOutOfMemory
    assert out_of_memory.report.to_dict()["findings"][0]["cause"] == "host-alloc-failed"


def test_a_report_keeps_its_json():
    saved = load("report")
    found, expected = saved["report"].to_dict(), saved["json"]

    assert found.pop("findings")[0].items() >= expected.pop("findings")[0].items()
    assert found.items() >= expected.items()
    assert saved["report"].findings[0].forecast.limit_step == 9


def test_public_functions_and_classes():
    assert all(value is getattr(oomwise, name) for name, value in load("public_names").items())


def test_the_state_of_a_protected_trainer():
    assert type(load("protection")) is ProtectionState


def test_checkpoints():
    model = torch.nn.Linear(2, 1)
    optimizer, sampler = torch.optim.Adam(model.parameters()), oomwise.BudgetSampler([3, 4, 5, 9] * 3, max_tokens=20)

    rest = oomwise.load_checkpoint(FOLDER / "checkpoint.pt", model=model, optimizer=optimizer, sampler=sampler)
    with pytest.warns(UserWarning, match="nothing took the weights"):
        with_records = oomwise.load_checkpoint(FOLDER / "checkpoint_with_records.pt", {"weights_only": False})

    assert rest == {"step": 1} and (sampler.state_dict()["seed"], sampler.state_dict()["epoch"]) == (1, 2)
    assert optimizer.state[model.weight]["exp_avg"].tolist() == [pytest.approx([0.1, 0.1])]
    torch.testing.assert_close(model.state_dict(), with_records["model"], rtol=0, atol=0)
    assert as_plain(with_records["records"]) == [("a b", [0, 1, 2]), ("c", [0])]


@pytest.mark.parametrize("old_path", _old_pickles._MOVED)
def test_each_moved_name_exists(old_path):
    module, _, name = f"oomwise.{old_path}".rpartition(".")

    assert callable(getattr(importlib.import_module(module), name))


def test_other_names_are_still_missing():
    assert not hasattr(importlib.import_module("oomwise.prevent.guard"), "Ladder")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("oomwise.prevention")
