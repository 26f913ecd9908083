"""What a protected step costs and saves, beside Trainer's `auto_find_batch_size`."""

import contextlib
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

import oomwise

STEPS, ROWS, LONG_STEP, CAPACITY = 40, 16, 32, "150MiB"
PAIRS, RESCUES = 200, 1000


def bert(width, layers):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=1000, num_attention_heads=4, **sizes, **no_dropout)
    return transformers.BertForSequenceClassification(config)


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": torch.tensor([row["labels"] for row in rows])}


class StepCounter(transformers.TrainerCallback):
    steps = 0

    def on_step_end(self, *_, **__):
        self.steps += 1


def train(way):
    """The weights at the end, the steps that were run, and the last batch size."""
    model, counter = bert(128, 2), StepCounter()
    lengths = [512 if row == (LONG_STEP - 1) * ROWS else 12 + row % 20 for row in range(STEPS * ROWS)]
    rows = [{"input_ids": torch.randint(1, 1000, (length,)), "labels": length % 2} for length in lengths]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=ROWS,
            train_sampling_strategy="sequential",
            auto_find_batch_size=way == "auto_find_batch_size",
            use_cpu=True,
            disable_tqdm=True,
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, collate, rows, callbacks=[counter])
        with contextlib.nullcontext() if way == "no cap" else oomwise.simulated_gpu(CAPACITY):
            (oomwise.protect(trainer) if way == "protect" else trainer).train()
    weights = torch.cat([one.detach().flatten() for one in model.parameters()])
    return weights, counter.steps, trainer._train_batch_size


def compare_with_auto_find_batch_size():
    print("| Run | Steps run | Last batch size | Largest difference in a weight |\n|---|---|---|---|")
    results = {way: train(way) for way in ("no cap", "protect", "auto_find_batch_size")}
    for way, (weights, steps, batch_size) in results.items():
        print(f"| {way} | {steps} | {batch_size} | {float((weights - results['no cap'][0]).abs().max()):.1e} |")


def time_steps(label, model, accumulation=1, **options):
    """Plain and guarded steps take turns on one model."""
    ids = torch.randint(1, 1000, (8, 32), device=next(model.parameters()).device)
    batch, guard = {"input_ids": ids, "labels": ids[:, 0] % 2}, oomwise.Guard(model, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def step_s(backward):
        began = time.perf_counter()
        optimizer.zero_grad()
        for _ in range(accumulation):
            backward(lambda part: model(**part).loss, batch)
        optimizer.step()
        if ids.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    ways = [lambda loss_fn, part: loss_fn(part).backward(), guard.backward]
    pairs = [{way: step_s(way) for way in ways[:: 1 if turn % 2 else -1]} for turn in range(PAIRS + 4)][4:]
    low, median, high = statistics.quantiles([pair[ways[1]] / pair[ways[0]] for pair in pairs], n=4)
    plain_ms = 1000 * statistics.median(pair[ways[0]] for pair in pairs)
    if os.environ.get("RANK", "0") == "0":
        print(f"| {label} | {plain_ms:.0f} ms | {median:.3f}× ({low:.3f} to {high:.3f}) |", flush=True)


def grow_over_rescues():
    """Each step fails halfway through its backward pass, with gradients of an earlier batch present."""
    model, batch = bert(32, 1), collate([{"input_ids": torch.randint(1, 1000, (16,)), "labels": 0}] * 4)
    guard, failures, levels = oomwise.Guard(model, repeatable=True), [], []

    def fail(_):
        if failures and failures.pop():
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.bert.pooler.dense.weight.register_hook(fail)
    standard_error = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # each rescue prints a line
    for rescue in range(RESCUES + 100):
        failures.append(True)
        guard.backward(lambda part: model(**part).loss, batch)
        if rescue in (99, RESCUES + 99):
            gc.collect()
            levels.append((psutil.Process().memory_info().rss, len(gc.get_objects())))
    os.dup2(standard_error, 2)
    (first_bytes, first_objects), (last_bytes, last_objects) = levels
    print(f"Over {RESCUES:,} rescues: {last_bytes - first_bytes:+,} bytes, {last_objects - first_objects:+} objects")


def main():
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        time_steps("DDP, two gloo ranks", DistributedDataParallel(bert(256, 4)))
        time_steps("DDP, two gloo ranks, repeatable", DistributedDataParallel(bert(256, 4)), repeatable=True)
        return
    if torch.cuda.is_available():  # only there does it watch the memory, to know when to get ready
        for layers in (2, 4, 12):
            time_steps(f"{layers} layers on CUDA", bert(256, layers).cuda())
        return
    compare_with_auto_find_batch_size()
    grow_over_rescues()
    print("| Step | Plain | Guarded, with quartiles |\n|---|---|---|")
    time_steps("One batch", bert(256, 4))
    time_steps("Two batches, accumulated", bert(256, 4), accumulation=2)
    time_steps("One batch, a small model", bert(32, 2))
    time_steps("One batch, repeatable", bert(256, 4), repeatable=True)
    time_steps("One batch, a small model, repeatable", bert(32, 2), repeatable=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, __file__], check=True)


if __name__ == "__main__":
    main()
