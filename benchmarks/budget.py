"""BudgetSampler's padding, planning time and speed, beside the largest fixed batch that is safe under the same cap."""

import time

import numpy as np
import torch
from transformers import BertConfig, BertForSequenceClassification

import oomwise

LONGEST, ACTIVATIONS, CAPACITY = 512, "64MiB", "150MiB"


def heavy_tailed(count):
    return np.minimum(8 + 20 * np.random.default_rng(0).pareto(1.3, count), LONGEST).astype(int)


def padding(lengths, batches):
    return 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches)


def make_model():
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 512}
    return BertForSequenceClassification(BertConfig(vocab_size=1000, **sizes))


def train(model, lengths, batches):
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in batches:
        mask = torch.arange(lengths[batch].max()) < torch.tensor(lengths[batch])[:, None]
        optimizer.zero_grad()
        model(mask.long(), mask, labels=torch.zeros(len(batch), dtype=torch.long)).loss.backward()
        optimizer.step()


def fits(lengths, batches):
    try:
        with oomwise.simulated_gpu(CAPACITY):
            train(make_model(), lengths, batches)
    except torch.OutOfMemoryError:
        return False
    return True


def main():
    torch.set_num_threads(1)
    lengths, began = heavy_tailed(10_000_000), time.perf_counter()
    batches = list(oomwise.BudgetSampler(lengths, max_tokens=8192))
    seconds = time.perf_counter() - began
    print(f"10 million lengths, planned and listed: {seconds:.1f} s, with {padding(lengths, batches):.1%} padding")
    lengths = heavy_tailed(4000)
    rows = next(rows for rows in range(1, 999) if not fits(np.full(rows + 1, LONGEST), [range(rows + 1)] * 2))
    budgeted = list(oomwise.BudgetSampler(lengths, max_bytes=ACTIVATIONS, model=make_model()))
    print(f"Under {CAPACITY}, {rows} rows are safe; the budgeted epoch fits: {fits(lengths, budgeted)}")
    fixed = np.array_split(np.random.default_rng(0).permutation(len(lengths)), -(-len(lengths) // rows))
    for label, batches in (("Fixed", fixed), ("Budget", budgeted)):
        began = time.perf_counter()
        train(make_model(), lengths, batches)
        speed = len(lengths) / (time.perf_counter() - began)
        print(f"{label}: {len(batches)} batches, {padding(lengths, batches):.1%} padding, {speed:.0f} samples a second")


if __name__ == "__main__":
    main()
