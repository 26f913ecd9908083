"""Short real trainings in each framework, and a comparison of a capped, protected one with a free one."""

import collections
import contextlib
import functools
import importlib
import os
import random
import tempfile
from dataclasses import dataclass

import pytest
import torch
import transformers
from guard_harness import Cap
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn import functional as F

import oomwise

WORDS = "abcdefg"


@dataclass
class Comparison:
    error: float
    failures: int
    logs: dict
    expected_logs: dict


@contextlib.contextmanager
def in_a_new_folder():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
        patches.chdir(folder)
        yield


def sentence_parts(name):
    """`losses` or `modules`, which have moved."""
    try:
        return importlib.import_module(f"sentence_transformers.sentence_transformer.{name}")
    except ModuleNotFoundError:
        return importlib.import_module(f"sentence_transformers.{name.replace('modules', 'models')}")


def compare(training, share, **promises):
    """`training(prepare)` gives the model, and a function that trains it and returns what was logged."""

    def run(prepare, cap):
        transformers.set_seed(0)
        with in_a_new_folder():
            model, train = training(prepare)
            before = weights(model)
            with cap:
                logs = train()
        return weights(model) - before, logs

    with in_a_new_folder():
        training(lambda trainer: trainer)  # imports draw random numbers
    expected, expected_logs = run(lambda trainer: trainer, free := Cap())
    found, logs = run(functools.partial(oomwise.protect, **promises), cap := Cap(share * free.peak_bytes))
    return Comparison(float((found - expected).norm() / expected.norm()), cap.failures, logs, expected_logs)


def weights(model):
    return torch.cat([one.detach().flatten() for one in model.parameters()])


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate("?#." + WORDS)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="?", pad_token="#", eos_token=".")


def text(most_words=90):
    return " ".join(random.choices(WORDS, k=random.randint(most_words // 3, most_words)))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 1024, "num_attention_heads": 2, "num_hidden_layers": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))


def bert_config(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertConfig(vocab_size=16, max_position_embeddings=128, **sizes, **no_dropout, **options)


# SGD, since Adam blows the rounding errors of tiny gradients up to its whole step.
ARGUMENTS = {
    "output_dir": "out",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
    "save_strategy": "no",
    "optim": "sgd",
    "learning_rate": 0.5,
    "max_steps": 2,
    "logging_steps": 1,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
}
TRL_ARGUMENTS = ARGUMENTS | {"bf16": False, "gradient_checkpointing": False}


def logged_by(trainer, train=None):
    def run():
        (train or trainer.train)()
        return {
            f"{index} {name}": value
            for index, entry in enumerate(trainer.state.log_history)
            for name, value in entry.items()
            if "runtime" not in name and "per_second" not in name
        }

    return run


def tagger(prepare):
    """Its loss is a mean over the labelled tokens, and its evaluation batch is the largest."""
    words = tokenizer()
    rows = [{"input_ids": (ids := words(text())["input_ids"]), "labels": [one % 2 for one in ids]} for _ in range(48)]
    arguments = transformers.TrainingArguments(**ARGUMENTS, eval_strategy="steps", per_device_eval_batch_size=48)
    trainer = transformers.Trainer(
        transformers.BertForTokenClassification(bert_config()),
        arguments,
        transformers.DataCollatorForTokenClassification(words),
        rows,
        rows,
        compute_metrics=lambda result: {
            "check": float(abs(result.predictions[::5] + 1).mean() + result.label_ids[7, 3])
        },
    )
    return trainer.model, logged_by(prepare(trainer))


def two_backward_passes(prepare):
    class Adversarial(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            self.accelerator.backward(model(**inputs).logits.square().mean())
            return super().compute_loss(model, inputs, **options)

    rows = [{"input_ids": torch.randint(3, 9, (8,)), "labels": row % 2} for row in range(16)]
    model = transformers.BertForSequenceClassification(bert_config())
    return model, logged_by(prepare(Adversarial(model, transformers.TrainingArguments(**ARGUMENTS), None, rows)))


def lora():
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])


def sft(prepare, **options):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    data = Dataset.from_list([{"text": text()} for _ in range(32)])
    options = options or {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 32}
    arguments = SFTConfig(**TRL_ARGUMENTS, **options)
    trainer = SFTTrainer(
        llama(), arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), peft_config=lora()
    )
    return trainer.model, logged_by(prepare(trainer))


def unevaluated_sft(prepare):
    return sft(prepare, max_length=96)


def packed_sft(prepare):
    return sft(prepare, packing=True, max_length=96)


def flattened_sft(prepare):
    """Each batch is one row."""
    return sft(prepare, packing=True, padding_free=True, max_length=96)


def dpo(prepare):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    data = Dataset.from_list([{"prompt": "a b", "chosen": f" {text()}", "rejected": f" {text()}"} for _ in range(32)])
    arguments = DPOConfig(**TRL_ARGUMENTS)
    trainer = DPOTrainer(llama(), args=arguments, train_dataset=data, processing_class=tokenizer(), peft_config=lora())
    return trainer.model, logged_by(prepare(trainer))


def sentence_model():
    from sentence_transformers import SentenceTransformer

    modules = sentence_parts("modules")
    transformers.BertModel(bert_config()).save_pretrained("base")
    tokenizer().save_pretrained("base")
    return SentenceTransformer(modules=[modules.Transformer("base"), modules.Pooling(16)], device="cpu")


def sentence_objectives(prepare):
    """One loss couples its rows, and the other has weights of its own."""
    from datasets import Dataset
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments

    losses = sentence_parts("losses")
    model = sentence_model()
    pairs = Dataset.from_list([{"a": text(), "b": text(), "label": row % 3} for row in range(8)])
    objectives = {"near": losses.MultipleNegativesRankingLoss(model), "kind": losses.SoftmaxLoss(model, 16, 3)}
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(**ARGUMENTS),
        {"near": pairs.remove_columns("label"), "kind": pairs},
        loss=objectives,
    )
    return nn.ModuleList(objectives.values()), logged_by(prepare(trainer))


def sentence_fit(prepare):
    from sentence_transformers import InputExample

    losses = sentence_parts("losses")
    model = prepare(sentence_model())
    examples = [InputExample(texts=[text(), text()], label=row / 8) for row in range(8)]
    loader = torch.utils.data.DataLoader(examples, batch_size=4)
    objectives = [(loader, losses.MultipleNegativesRankingLoss(model)), (loader, losses.CosineSimilarityLoss(model))]
    options = {"optimizer_class": torch.optim.SGD, "optimizer_params": {"lr": 0.5}, "warmup_steps": 0}
    return model, lambda: model.fit(objectives, show_progress_bar=False, **options) or {}


def lightning(prepare, normalise=False):
    import lightning as L
    from torchmetrics.classification import MulticlassAccuracy

    logs = {}

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            middle = [nn.BatchNorm1d(64)] * normalise
            self.net = nn.Sequential(*middle, *(one for _ in range(8) for one in (nn.Linear(8, 8), nn.Tanh())))
            self.accuracy = MulticlassAccuracy(8, average="micro")
            self.kept, self.correct, self.batches = [], 0, 0
            self.steps, self.scale, self.best = 0, 1.0, float("inf")
            self.seen = {"held out": {"classes": torch.zeros(8), "recent": collections.deque(maxlen=1)}}

        def on_before_zero_grad(self, _):
            self.scale += 0.25

        def training_step(self, batch, index):
            self.steps += 1
            logits = self.net(batch[0]).mean(1) * self.scale * self.steps
            self.accuracy(logits, batch[1])
            self.log_dict({"loss": (loss := F.cross_entropy(logits, batch[1])), "accuracy": self.accuracy})
            self.log("rows", float(len(logits)), on_epoch=True, sync_dist=True)
            return {"loss": loss, "logits": logits.detach()}

        def validation_step(self, batch, index):
            logits = self.net(batch[0]).mean(1)
            self.log("held_out", F.cross_entropy(logits, batch[1]), batch_size=len(logits))
            self.kept.append(logits)
            self.correct += int((logits.argmax(1) == batch[1]).sum())
            self.batches += 1
            self.seen["held out"]["classes"] += batch[1].bincount(minlength=8)
            self.seen["held out"]["recent"].append(batch[1].numpy())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    class Recorder(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            logs["hooks"] = logs.get("hooks", 0) + 1

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            logs.update({f"{index} {name}": float(value) for name, value in trainer.callback_metrics.items()})
            logs[f"{index} logits"] = float(outputs["logits"][-1, 0]) + len(outputs["logits"])

        def on_validation_end(self, trainer, module):
            logs.update({name: float(value) for name, value in trainer.callback_metrics.items()})
            logs.update(kept=len(module.kept), last=float(module.kept[-1][-1, 0]), batches=module.batches)
            classes, recent = module.seen["held out"].values()
            logs.update(best=module.best, steps=module.steps, classes=float(classes.sum()), recent=len(recent[0]))
            logs.update(correct=module.correct, counted=int(module.accuracy.tp.sum() + module.accuracy.fn.sum()))

    data = torch.utils.data.TensorDataset(torch.randn(64, 64, 8), torch.randint(0, 8, (64,)))
    ranks = {"devices": 2, "strategy": "ddp"} if "RANK" in os.environ else {"devices": 1}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, callbacks=[Recorder()], **ranks, **quiet
    )
    model, loaders = Classifier(), [torch.utils.data.DataLoader(data, rows) for rows in (16, 16 if normalise else 64)]
    return model, lambda: prepare(trainer).fit(model, *loaders) or logs


def lightning_with_batch_norm(prepare):
    return lightning(prepare, normalise=True)
