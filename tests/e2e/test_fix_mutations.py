"""No seeded mutation of a real Trainer or Lightning script that changes a loss, a figure or a file is verified."""

import random
import re

import pytest

from oomwise.diagnose.fixes import Advice
from oomwise.fix.proof import Prover, Status
from oomwise.fix.runs import Runner
from oomwise.source.reach import SourceEdit
from oomwise.supervise.job import Job

pytestmark = [pytest.mark.variant, pytest.mark.needs(transformers="5", lightning="2.6")]

# Each number in angle brackets reaches a result. The jobs also write times, and names that hold them.
TRAINER = """
import json, torch, transformers as t
rows = [{"input_ids": (ids := torch.randint(50, (8,))), "labels": ids} for _ in range(16)]
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
options = t.TrainingArguments(
    "out", max_steps=4, learning_rate=<3>e-3, logging_steps=<2>, eval_strategy="steps", eval_steps=2, save_steps=<4>,
    report_to="tensorboard", use_cpu=True,
)
scores = lambda result: {"f1": float(result.predictions.mean()) * <5>}
trainer = t.Trainer(model, options, train_dataset=rows, eval_dataset=rows[:<6>], compute_metrics=scores)
trainer.train()
json.dump(trainer.predict(rows[:<7>]).predictions.argmax(-1).tolist(), open("answers.json", "w"))
"""
LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.best = torch.nn.Linear(8, 1), <2>
    def training_step(self, rows):
        self.log("spread", rows.std() * <3>)
        return self.net(rows).square().mean() * <4>
    def validation_step(self, rows):
        self.log("error", self.net(rows).abs().mean() + <5>)
    def on_save_checkpoint(self, checkpoint):
        checkpoint["best"] = self.best
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
loader = torch.utils.data.DataLoader(torch.randn(16, 8), 4, shuffle=True)
logger = lightning.pytorch.loggers.CSVLogger("logs")
lightning.Trainer(max_epochs=2, log_every_n_steps=<2>, logger=logger, accelerator="cpu").fit(Model(), loader, loader)
"""
NUMBER = re.compile(r"<(\d)>")


@pytest.mark.parametrize("template", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_only_the_unchanged_script_is_verified(tmp_path, monkeypatch, template):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "train.py").write_text(original := NUMBER.sub(r"\1", template))
    runner = Runner(Job.script(script.name, []), None, None)
    prover = Prover(runner.run(SourceEdit(), False), False, lambda *options: runner.run(SourceEdit(), False, *options))

    def prove(source):
        edit = SourceEdit({script: original.encode()}, {script: NUMBER.sub(r"\1", source).encode()})
        return prover.prove(runner.run(edit, True), [Advice("The patch", changes_results=True)], edit)

    assert (proof := prove(f"import gc\n{template}")).status is Status.VERIFIED, proof.text
    for found in NUMBER.finditer(template):
        digit = random.Random(found.start()).choice("1234".replace(found[1], ""))
        proof = prove(template[: found.start()] + digit + template[found.end() :])
        assert proof.status is Status.CHANGES_RESULTS, template[: found.end()]
