"""`--to-loggers`, read back from real TensorBoard files."""

import json
import sys

import pytest
from script_parts import LLAMA
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

LEAK = """
import glob, time
kept = []
def leak(step):
    kept.append(torch.ones(2**20))
    deadline = time.time() + 20
    while step == 45 and not glob.glob("*/*.forecast.json") and time.time() < deadline:
        time.sleep(0.05)  # the forecast comes from another process
"""
TRAINER = f"""{LLAMA}{LEAK}
from transformers import TrainerCallback
class Leaking(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        leak(state.global_step)
arguments = TrainingArguments(max_steps=60, logging_steps=10, save_steps=60, **QUIET | dict(report_to="tensorboard"))
Trainer(llama(100), arguments, train_dataset=rows(64), callbacks=[Leaking()]).train()
"""
LIGHTNING = f"""
import lightning, torch
{LEAK}
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
    def training_step(self, batch, index):
        leak(index)
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
with WATCHING:
    trainer = lightning.Trainer(max_steps=60, log_every_n_steps=10, default_root_dir="out", enable_progress_bar=False)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(100, 8)))
"""


def scalars(project):
    [file] = project.folder.glob("out/**/events.out.tfevents.*")
    events = EventAccumulator(str(file)).Reload()
    names = events.Tags()["scalars"]
    return {name.removeprefix("train/"): {one.step: one.value for one in events.Scalars(name)} for name in names}


def assert_shows_the_leak(series):
    resident = list(series["oomwise/host_resident_mib"].values())
    assert series["oomwise/host_resident_mib"].keys() == series["oomwise/host_peak_mib"].keys() == series["loss"].keys()
    assert resident[-1] - resident[0] == pytest.approx(50 * 4, rel=0.2)
    assert list(series["oomwise/growth_per_step_mib"].values())[-1] == pytest.approx(4, rel=0.1)
    assert 0 < list(series["oomwise/steps_to_limit"].values())[-1] < 2**40 / 2**22


@pytest.mark.variant
def test_trainer_logs_memory_and_the_forecast_and_prints_what_it_did(project):
    result = project.run(TRAINER, "--to-loggers")

    assert_shows_the_leak(scalars(project))
    assert "oomwise" not in result.stdout and not list(result.folder.glob("*.json"))
    history = json.loads((project.folder / "out/checkpoint-60/trainer_state.json").read_text())["log_history"]
    assert len(history) == 6 and "oomwise" not in str(history)


@pytest.mark.variant
def test_lightning_logs_them_from_inside_watch(project):
    done = project.call(
        [
            sys.executable,
            project.write(LIGHTNING.replace("WATCHING", "__import__('oomwise').watch('run', to_loggers=True)")),
        ]
    )

    assert done.returncode == 0, done.stderr
    assert_shows_the_leak(scalars(project))


@pytest.mark.variant
def test_without_the_flag_the_loggers_get_nothing(project):
    project.run(LIGHTNING.replace("WATCHING", "open(__file__)"))

    assert scalars(project).keys() == {"loss", "epoch"}
