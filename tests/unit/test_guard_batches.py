"""The layouts of a batch that `Guard` can split."""

import collections
import dataclasses

import pytest
import torch
from guard_harness import error_of, gradients, plain_gradients, refusing
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from transformers import BatchEncoding

import oomwise
from oomwise._torch import tree
from oomwise.cures.guard.layouts import layouts_of

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor
    names: list


def stacked(samples):
    return torch.stack([one["x"] for one in samples]), torch.stack([one["y"] for one in samples])


# How to make each batch from inputs and targets, and how to get those back.
LAYOUTS = {
    "tensor": (lambda x, y: torch.cat([x, y], 1), lambda batch: batch.split([4, 1], 1)),
    "tuple": (lambda x, y: (x, y), tuple),
    "list": (lambda x, y: [x, y], tuple),
    "named tuple": (Pair, lambda batch: (batch.x, batch.y)),
    "nested dict": (
        lambda x, y: {"in": [{"x": x}], "y": y, "task": "a", "scale": torch.ones(()), "shared": torch.ones(3)},
        lambda batch: (batch["in"][0]["x"] * batch["scale"] * batch["shared"].mean(), batch["y"]),
    ),
    "BatchEncoding": (lambda x, y: BatchEncoding({"x": x, "y": y}), lambda batch: (batch.to("cpu").x, batch.y)),
    "dataclass": (
        lambda x, y: Record(x, y, [str(row) for row in range(len(x))]),
        lambda batch: (batch.x, batch.y + torch.tensor([[float(name)] for name in batch.names])),
    ),
    "list of samples": (lambda x, y: [{"x": a, "y": b} for a, b in zip(x, y, strict=True)], stacked),
    "lists of tensors": (lambda x, y: (list(x), list(y)), lambda batch: tuple(map(torch.stack, batch))),
    "arrays": (lambda x, y: (x.numpy(), y.numpy()), lambda batch: tuple(map(torch.from_numpy, batch))),
}


def assert_splits(make, read, rows=7, most_rows=2, **options):
    torch.manual_seed(0)
    model, batch = nn.Linear(4, 1), make(torch.randn(rows, 4), torch.randn(rows, 1))

    def loss_of(model, part):
        assert type(part) is type(batch)
        inputs, targets = read(part)
        return F.mse_loss(model(inputs), targets)

    expected, expected_loss = plain_gradients(model, loss_of, batch)
    limited = refusing(lambda part: loss_of(model, part), most_rows, lambda part: len(read(part)[0]))
    loss = oomwise.Guard(model, separable=True, **options).backward(limited, batch)
    assert max(error_of(gradients(model), expected), error_of(loss, expected_loss)) < 1e-5


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_split_into_parts_of_its_own_type(name):
    assert_splits(*LAYOUTS[name])


def test_a_layout_of_the_users_own():
    assert_splits(
        lambda x, y: torch.cat([x, y], 1).T,
        lambda batch: batch.T.split([4, 1], 1),
        count_rows=lambda batch: batch.shape[1],
        take_rows=lambda batch, rows: batch[:, rows],
    )


@settings(max_examples=25)
@given(st.sampled_from(list(LAYOUTS)), st.integers(3, 12), st.integers(2, 11))
def test_any_number_of_rows(name, rows, most_rows):
    assert_splits(*LAYOUTS[name], rows=rows, most_rows=most_rows)


@given(st.sampled_from(list(LAYOUTS)), st.integers(2, 9))
def test_taking_every_row_gives_the_batch_back(name, rows):
    batch = LAYOUTS[name][0](torch.randn(rows, 4), torch.randn(rows, 1))

    for layout in layouts_of(batch):
        assert str(list(tree.leaves(layout.take(range(layout.rows))))) == str(list(tree.leaves(batch)))
