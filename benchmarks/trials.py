"""The parent's memory over 100 leaking trials, and the time that isolation adds, with transformers imported."""

import itertools
import statistics
import time

import optuna
import psutil
import torch
from transformers import BertConfig, BertForSequenceClassification

import oomwise

TRIALS = 100
kept = []


def objective(trial):
    model = BertForSequenceClassification(
        BertConfig(vocab_size=8000, hidden_size=128, num_hidden_layers=2, num_attention_heads=2)
    )
    optimizer = torch.optim.AdamW(model.parameters(), trial.suggest_float("rate", 1e-5, 1e-3))
    for _ in range(3):
        loss = model(torch.ones(4, 16, dtype=torch.long), labels=torch.ones(4, dtype=torch.long)).loss
        loss.backward()
        optimizer.step()
    kept.append(optimizer)
    return loss.item()


def search(label, function):
    levels, study = [], optuna.create_study(sampler=optuna.samplers.RandomSampler(0))

    def note(*_):
        levels.append((time.perf_counter(), psutil.Process().memory_info().rss))

    note()
    study.optimize(function, n_trials=TRIALS, callbacks=[note])
    times = [later[0] - earlier[0] for earlier, later in itertools.pairwise(levels)]
    growth_mib = (levels[-1][1] - levels[1][1]) / 2**20
    print(f"| {label} | {growth_mib:+,.0f} MiB | {times[0]:.2f} s | {statistics.median(times[1:]):.2f} s |", flush=True)


def main():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print("| Way | The parent, from trial 1 to 100 | First trial | Each later one |\n|---|---|---|---|")
    search("Forked", oomwise.isolated(objective))
    search("Fresh, as after CUDA was used", oomwise.isolated(objective, fresh=True))
    search("Not isolated", objective)


if __name__ == "__main__":
    main()
