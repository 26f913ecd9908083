"""A protected framework trains under a cap as it would have without one."""

import copy
import pickle
import re
import weakref

import optuna
import protected_runs
import pytest
import torch
import transformers
from guard_harness import Language, error_of, gradients, language_batch, plain_gradients, refusing, tokens_in
from script_parts import LLAMA
from torch.nn import functional as F

import oomwise

pytestmark = pytest.mark.filterwarnings("ignore")
NEEDS_TRL = pytest.mark.needs(trl="1.0")
PACKING = [pytest.mark.variant, NEEDS_TRL]
SPLIT, RECOMPUTED, EVALUATED = "rows into", "recomputed activations", "an evaluation batch ran out of memory"
TRAINING_SPLIT = rf"step \d+ .*{SPLIT}"


@pytest.mark.parametrize(
    ("training", "share", "promise", "lines"),
    [
        (protected_runs.tagger, 0.2, "separable", [SPLIT, EVALUATED]),
        pytest.param(protected_runs.unevaluated_sft, 0.7, "separable", [TRAINING_SPLIT], marks=NEEDS_TRL),
        pytest.param(protected_runs.sft, 0.45, "separable", [SPLIT, EVALUATED], marks=pytest.mark.variant),
        pytest.param(protected_runs.packed_sft, 0.7, "separable", [TRAINING_SPLIT], marks=PACKING),
        pytest.param(protected_runs.flattened_sft, 0.7, "separable", [RECOMPUTED], marks=PACKING),
        pytest.param(protected_runs.dpo, 0.85, "separable", [RECOMPUTED], marks=pytest.mark.variant),
        (protected_runs.sentence_objectives, 0.6, "separable", [TRAINING_SPLIT, RECOMPUTED]),
        (protected_runs.sentence_fit, 0.6, "repeatable", [RECOMPUTED]),
        (protected_runs.lightning, 0.6, "separable", [TRAINING_SPLIT, EVALUATED]),
        (protected_runs.lightning_with_batch_norm, 0.7, "repeatable", [RECOMPUTED]),
    ],
)
def test_the_weights_and_the_logs_stay_as_they_were(training, share, promise, lines, capfd):
    found = protected_runs.compare(training, share, **{promise: True})

    assert found.error < 1e-4
    assert found.logs == pytest.approx(found.expected_logs, rel=1e-4, abs=1e-6)
    said = "\n".join(re.findall("oomwise: .*", capfd.readouterr().err))
    assert [line for line in lines if not re.search(line, said)] == [], said


@pytest.mark.parametrize("training", [protected_runs.sft, protected_runs.lightning, protected_runs.two_backward_passes])
def test_with_memory_to_spare_nothing_changes_at_all(training, capfd):
    found = protected_runs.compare(training, 9, repeatable=True)

    assert found.logs == found.expected_logs
    assert found.error == 0 and "oomwise: step" not in capfd.readouterr().err


@pytest.mark.parametrize("training", [protected_runs.tagger, protected_runs.lightning])
def test_by_default_no_step_runs_again_and_the_error_names_the_flags(training):
    with pytest.raises(torch.OutOfMemoryError) as raised:
        protected_runs.compare(training, 0.7)

    [note] = raised.value.__notes__
    assert re.search("add --repeatable .*: you promise .*\n.*add --separable .*: you promise", note)


def logged_in_parts(labels, dropout, most_rows):
    """Trains on one batch, of which every row is predicted to be positive that has a positive input."""
    import lightning

    class Detector(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, _):
            scores = refusing(lambda x: F.dropout(x, dropout) * self.scale - 0.5, most_rows, len)(batch[0])
            is_hit = (scores > 0) & (batch[1] > 0)
            loss = F.binary_cross_entropy_with_logits(scores, batch[1])
            self.log_dict({"loss": loss, "accuracy": ((scores > 0) == (batch[1] > 0)).float().mean()})
            self.log("recall", is_hit.sum() / batch[1].sum().clamp(min=1))
            self.log("precision", is_hit.sum() / (scores > 0).sum().clamp(min=1))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    torch.manual_seed(0)
    inputs, targets = ([float(one in kinds) for one in labels.replace(" ", "")] for kinds in ("hf", "hm"))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = oomwise.protect(lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet), separable=True)
    trainer.fit(Detector(), torch.utils.data.DataLoader([(torch.tensor(inputs), torch.tensor(targets))], None))
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


# Hits, misses, false alarms and true negatives, in four parts. In the second, the first two parts have the same recall.
@pytest.mark.parametrize("labels", ["hhmn hnnn mmfn hfff", "hhnn hhhh hmnn hmnn"])
def test_a_logged_mean_is_merged_and_a_logged_ratio_is_never_averaged(labels, capfd):
    expected, found = logged_in_parts(labels, 0, 16), logged_in_parts(labels, 0, 8)

    assert "recall" not in found and "did not log `recall`" in capfd.readouterr().err
    assert found == pytest.approx({name: expected[name] for name in found.keys() | {"loss", "accuracy"}})


def test_a_ratio_that_looks_like_a_mean_without_dropout_is_not_averaged_with_it():
    assert logged_in_parts("hhhf hfff hhff hhhh", 0.5, 8).keys() == {"loss"}


def test_accelerate_scales_and_accumulates():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    accelerator, batches = (
        Accelerator(cpu=True, gradient_accumulation_steps=2),
        [language_batch(seed=n) for n in (0, 1)],
    )
    model = accelerator.prepare(Language())
    expected, _ = plain_gradients(model, Language.loss, *batches)
    guard = oomwise.Guard(model, weight=tokens_in, separable=True, backward=accelerator.backward)

    for batch in batches:
        with accelerator.accumulate(model):
            guard.backward(refusing(model.loss, 3), batch)

    AcceleratorState._reset_state(True)
    assert error_of(gradients(model), expected / 2) < 1e-5


def test_a_training_step_of_the_users_own_is_named(tmp_path, capfd):
    class Adversarial(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return model(**inputs).loss.detach()

    arguments = transformers.TrainingArguments(**protected_runs.ARGUMENTS | {"output_dir": tmp_path})
    model = transformers.BertForSequenceClassification(protected_runs.bert_config())
    rows = [{"input_ids": torch.ones(4, dtype=torch.long), "labels": 0}] * 8

    oomwise.protect(Adversarial(model, arguments, train_dataset=rows), repeatable=True).train()

    assert "Adversarial.training_step does not call Trainer's" in capfd.readouterr().err


def test_a_protected_lightning_trainer_can_be_sent_to_a_spawned_rank():
    import lightning

    trainer = oomwise.protect(lightning.Trainer(logger=False))

    for twin in (pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)):
        assert twin._oomwise_protection.training is not trainer._oomwise_protection.training


@pytest.mark.variant
def test_the_flag_rescues_a_long_batch_and_the_verdict_still_names_it(project):
    source = f"""{LLAMA}
lengths = [1500 if row == 37 else 16 for row in range(64)]
data = [dict(input_ids=(ids := torch.randint(3, 100, (length,)).tolist()), labels=ids) for length in lengths]
from transformers import DataCollatorForSeq2Seq
arguments = TrainingArguments(num_train_epochs=1, per_device_train_batch_size=4, save_strategy="no", **QUIET)
Trainer._get_train_sampler = lambda *_: range(64)
Trainer(llama(2000), arguments, DataCollatorForSeq2Seq(word_tokenizer()), data).train()
"""
    result = project.run(source, "--protect", "--separable", "--simulate-gpu", "120MiB")

    assert "finished after 16 steps" in result.report["outcome"]
    assert (result.causes, result.finding["step"]) == (["long-batch"], 10)
    assert "oomwise rescued the batch by splitting it" in result.finding["evidence"][-1]
    said = [line for line in result.stderr.splitlines() if line.startswith("oomwise: step") or "a step, held" in line]
    assert len(said) == 1 and said[0].startswith("oomwise: step 10 ran out of memory")


@pytest.mark.variant
def test_a_search_holds_one_model_at_a_time(tmp_path):
    models, alive = [], []

    def model_init(trial):
        alive.append(sum(weight() is not None for weight in models))
        model = transformers.BertForSequenceClassification(protected_runs.bert_config())
        models.append(weakref.ref(model.classifier.weight))
        return model

    def search(prepare):
        models.clear(), alive.clear()
        arguments = transformers.TrainingArguments(**protected_runs.ARGUMENTS | {"output_dir": tmp_path})
        rows = [{"input_ids": torch.full((4,), row), "labels": row % 2} for row in range(8)]
        trainer = prepare(transformers.Trainer(None, arguments, None, rows, rows, model_init=model_init))
        space = lambda trial: {"learning_rate": trial.suggest_float("rate", 0.1, 1)}  # noqa: E731
        best = trainer.hyperparameter_search(space, n_trials=3, sampler=optuna.samplers.RandomSampler(0))
        return best.objective, max(alive)

    (expected, plain_most), (found, most) = search(lambda trainer: trainer), search(oomwise.protect)

    assert found == expected and most == 0 < plain_most
