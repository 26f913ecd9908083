"""Batches under a budget of tokens or bytes."""

import pickle

import numpy as np
import pytest
import torch
from guard_harness import Cap
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from two_ranks import on_two_ranks

import oomwise

HEAVY_TAIL = np.minimum(8 + 20 * np.random.default_rng(0).pareto(1.3, 20_000), 2000).astype(int)


@settings(max_examples=150)
@given(st.data(), st.integers(1, 3), st.integers(1, 4), st.integers(0, 2000))
def test_every_sample_comes_once_and_every_batch_fits(data, columns, ranks, slack):
    rows = st.lists(st.integers(0, 300), min_size=columns, max_size=columns)
    table = np.array(data.draw(st.lists(rows, min_size=1, max_size=60)) * ranks)
    budget = int(np.maximum(table, 1).sum(1).max()) + slack

    samplers = [oomwise.BudgetSampler(table, budget, rank=rank, world_size=ranks) for rank in range(ranks)]
    shares = list(map(list, samplers))

    assert sorted(index for share in shares for batch in share for index in batch) == list(range(len(table)))
    assert len({*map(len, shares), *map(len, samplers)}) == 1
    assert all(
        len(batch) > 0 and len(batch) * table[batch].max(0).sum() <= budget for share in shares for batch in share
    )


@pytest.mark.parametrize("count", [300, 20_000])
def test_padding_is_low_and_epochs_differ(count):
    lengths, sampler = HEAVY_TAIL[:count], oomwise.BudgetSampler(HEAVY_TAIL[:count].tolist(), max_tokens=4096, seed=3)
    first = list(sampler)
    sampler.set_epoch(1)
    second = list(sampler)

    assert 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in first) <= 0.05
    assert len(first) == len(second) < lengths.sum() / 4096 * 1.1 + 50
    assert first != second and first == list(oomwise.BudgetSampler(lengths, max_tokens=4096, seed=3))
    assert first != list(oomwise.BudgetSampler(lengths, max_tokens=4096, seed=4))


def test_several_columns_fill_their_batches():
    table = np.minimum(np.random.default_rng(0).lognormal(4, 0.8, (5000, 3)), 512).astype(int)

    sampler = oomwise.BudgetSampler(table, 49_152)

    assert len(sampler) < 3 * table.sum() / 49_152


def test_the_costliest_batch_can_go_first():
    batches = list(oomwise.BudgetSampler(HEAVY_TAIL, 4096, costliest_first=True))

    costs = [len(batch) * HEAVY_TAIL[batch].max() for batch in batches]
    assert costs[:2] == sorted(costs)[:-3:-1] and costs != sorted(costs, reverse=True)


def test_it_resumes_in_the_middle_of_an_epoch(tmp_path):
    sampler, resumed = (oomwise.BudgetSampler(HEAVY_TAIL, 4096, seed=seed) for seed in (1, 2))
    sampler.set_epoch(4)
    batches = iter(DataLoader(range(len(HEAVY_TAIL)), batch_sampler=sampler))
    first = next(batches)
    oomwise.save_checkpoint(tmp_path / "file", sampler=sampler)

    oomwise.load_checkpoint(tmp_path / "file", sampler=resumed)
    resumed.set_epoch(4)

    assert list(resumed) == [batch.tolist() for batch in batches] and next(iter(resumed)) == first.tolist()
    resumed.load_state_dict(sampler.state_dict())
    assert len(list(resumed)) == len(sampler)
    with pytest.raises(oomwise.OomwiseError, match="other lengths"):
        oomwise.BudgetSampler(HEAVY_TAIL, 8192).load_state_dict(sampler.state_dict())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (
            [{"query": [10, 10, 20, 10], "answer": [50, 95, 700, 30]}, 100],
            {},
            r"row 2 has 700 tokens in column 'answer', .* set max_seq_length=80, which cuts 2 of 4 samples \(50%\)",
        ),
        ([[1, 2]], {}, "needs one budget"),
        ([[], 8], {}, "no lengths"),
        ([["long"], 8], {}, "not all whole numbers"),
        ([[1, -1], 8], {}, "not all whole numbers"),
        ([{"a": [1], "b": [1, 2]}, 8], {}, "not a table"),
        ([[1], 8], {"rank": 2, "world_size": 2}, "do not go together"),
    ],
)
def test_bad_input_gets_one_line(arguments, options, message):
    with pytest.raises(oomwise.OomwiseError, match=message):
        oomwise.BudgetSampler(*arguments, **options)


def test_a_budget_of_bytes_is_measured_on_the_model():
    import protected_runs
    import transformers

    config = protected_runs.bert_config(attn_implementation="eager")
    model, lengths, budget_bytes = transformers.BertForMaskedLM(config), np.minimum(HEAVY_TAIL[:400], 128), 6 * 2**20
    state = torch.get_rng_state()

    sampler = oomwise.BudgetSampler(lengths, max_bytes="6MiB", model=model)

    assert torch.equal(state, torch.get_rng_state()) and all(one.grad is None for one in model.parameters())
    peaks = []
    for batch in sampler:
        ids = torch.ones(len(batch), lengths[batch].max(), dtype=torch.long)
        with Cap() as cap:
            model(ids, labels=ids).loss.backward()
        peaks.append(cap.peak_bytes)
    assert 0.7 * budget_bytes < max(peaks) < 1.02 * budget_bytes
    short, long = (next(iter(oomwise.BudgetSampler([n] * 9000, max_bytes="6MiB", model=model))) for n in (16, 128))
    assert len(long) * 128 < 0.7 * len(short) * 16


ATTACHED = """
import protected_runs, transformers
rows = [dict(input_ids=[3] * (4 + index), labels=index % 2) for index in range(41)]
seen, pad = [], transformers.DataCollatorWithPadding(protected_runs.tokenizer())
def collate(samples):
    seen.append([len(sample["input_ids"]) - 4 for sample in samples])
    return pad(samples)
sampler = oomwise.BudgetSampler([len(row["input_ids"]) for row in rows], max_tokens=100)
arguments = transformers.TrainingArguments(**protected_runs.ARGUMENTS | dict(max_steps=-1, num_train_epochs=2))
model = transformers.BertForSequenceClassification(protected_runs.bert_config())
sampler.attach(transformers.Trainer(model, arguments, collate, rows)).train()
epochs = seen[: len(sampler)], seen[len(sampler) :]
"""


@pytest.mark.filterwarnings("ignore")
def test_trainer_takes_its_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(ATTACHED, names := {"oomwise": oomwise})

    first, second = names["epochs"]
    assert second == list(names["sampler"]) != first and sorted(np.concatenate(first)) == list(range(41))


@pytest.mark.variant
def test_two_ranks_of_trainer_share_each_epoch(project):
    ours, theirs = on_two_ranks(project, ATTACHED + "report(epochs=epochs)")

    for one, other in zip(ours["epochs"], theirs["epochs"], strict=True):
        assert len(one) == len(other) and sorted(np.concatenate(one + other)) == list(range(41))
    assert ours["epochs"][0] != ours["epochs"][1]


@pytest.mark.filterwarnings("ignore")
def test_sentence_transformers_trainer_takes_them_and_fit_refuses(tmp_path, monkeypatch):
    import protected_runs
    import sentence_transformers as st
    from datasets import Dataset

    monkeypatch.chdir(tmp_path)
    model, texts = protected_runs.sentence_model(), {name: [protected_runs.text() for _ in range(24)] for name in "ab"}
    lengths = {name: [len(text.split()) for text in column] for name, column in texts.items()}
    sampler, shapes = oomwise.BudgetSampler(lengths, 600), []
    loss = protected_runs.sentence_parts("losses").MultipleNegativesRankingLoss(model)
    loss.register_forward_pre_hook(lambda _, given: shapes.append([one["input_ids"].numel() for one in given[0]]))
    arguments = st.SentenceTransformerTrainingArguments(
        **protected_runs.ARGUMENTS | {"max_steps": -1, "num_train_epochs": 1}
    )

    sampler.attach(st.SentenceTransformerTrainer(model, arguments, Dataset.from_dict(texts), loss=loss)).train()

    assert len(shapes) == len(sampler) and max(map(sum, shapes)) <= 600
    assert len(list(oomwise.BudgetSampler(lengths, max_bytes="1MiB", model=model))) > 1
    examples = [st.InputExample(texts=list(pair)) for pair in zip(*texts.values(), strict=True)]
    with pytest.raises(oomwise.OomwiseError, match="would ignore the budget"):
        model.fit([(DataLoader(examples, batch_sampler=sampler), loss)])


@pytest.mark.parametrize("left", [40, 2, 0])
def test_a_resume_loses_no_batch_that_workers_have_fetched_ahead(left):
    sampler, resumed = (oomwise.BudgetSampler(HEAVY_TAIL[:999], 2048) for _ in range(2))
    batches, loader = (
        list(resumed),
        iter(DataLoader(range(999), batch_sampler=sampler, num_workers=1, prefetch_factor=4)),
    )
    used = [next(loader).tolist() for _ in batches[: -min(left, len(batches) - 3) or None]]

    resumed.load_state_dict(pickle.loads(pickle.dumps(sampler)).state_dict())

    assert used + list(resumed) == batches
    assert len(list(loader)) == len(batches) - len(used) and sampler.state_dict()["batches"] == 0
