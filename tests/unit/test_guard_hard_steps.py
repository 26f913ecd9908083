"""Steps with hidden state, and losses that couple their rows: `Guard` leaves the plain gradients, or raises."""

import contextlib
import itertools
import random
import types

import numpy as np
import pytest
import torch
from guard_harness import Cap, error_of, gradients, refusing
from torch import nn
from torch.nn import functional as F

import oomwise

pytestmark = pytest.mark.usefixtures("quick_collections")
WIDTH, STEPS = 32, 2
calls_so_far, noise = 0, torch.Generator()


class Centred(nn.Module):
    """Keeps a running centre, as DINO's loss does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        centred = x - self.centre
        self.centre.lerp_(x.mean(0) + 1, 0.5)
        return centred


class Noisy(nn.Module):
    def draw(self):
        return torch.rand((), generator=noise).item()

    def forward(self, x):
        return x * self.draw()


class Schedule:
    def __init__(self):
        self.step, self.noise = 0, np.random.RandomState(1)

    def __call__(self, x):
        self.step += 1
        return x * self.step + self.noise.rand()


# Each takes the model, and returns a function that changes the step's input by some state.
def own_generator(model):
    generator = torch.Generator().manual_seed(1)
    return lambda x: x + torch.randn(x.shape, generator=generator).to(x.device)


def generator_on_a_submodule(model):
    model[0].noise = torch.Generator().manual_seed(1)
    return lambda x: x * torch.rand((), generator=model[0].noise).item()


def global_generator_in_a_method(model):
    noise.manual_seed(1)
    return Noisy()


def numpy_generator(model):
    options = types.SimpleNamespace(rng=np.random.default_rng(1))
    return lambda x: x * float(options.rng.beta(1, 1))


def python_generator(model):
    generators = {"mixup": random.Random(1)}
    return lambda x: x * generators["mixup"].random()


def counter_on_the_model(model):
    model.step = 0

    def change(x):
        model.step += 1
        return x * model.step

    return change


def counter_in_a_closure(model):
    count = 0

    def change(x):
        nonlocal count
        count += 1
        return x * count

    return change


def global_counter(model):
    globals()["calls_so_far"] = 0

    def change(x):
        global calls_so_far
        calls_so_far += 1
        return x * calls_so_far

    return change


def tensor_in_a_closure(model):
    average = torch.ones(WIDTH).to(model[0].weight.device)
    return lambda x: x * average.mul_(1.5)


def criterion_buffer(model):
    return Centred().to(model[0].weight.device)


def object_of_the_users(model):
    return Schedule()


def iterator(model):
    counter = itertools.count(1)
    return lambda x: x * next(counter)


def memory_bank(model):
    bank = []
    return lambda x: bank.append(0) or x * len(bank)


def averaged_weights(model):
    teacher = nn.Linear(WIDTH, WIDTH).to(model[0].weight.device).requires_grad_(False)
    return lambda x: (teacher.weight.data.lerp_(model[0].weight.data, 0.5), teacher(x))[1]


PUT_BACK = [
    own_generator,
    counter_on_the_model,
    criterion_buffer,
    numpy_generator,
    generator_on_a_submodule,
    python_generator,
    counter_in_a_closure,
    global_counter,
    tensor_in_a_closure,
    object_of_the_users,
    global_generator_in_a_method,
]
OUT_OF_REACH = [iterator, memory_bank, averaged_weights]


def mean(out):
    return (out - 1).square().mean()


def capacity(out):
    """As in a mixture of experts, each takes so many rows and drops the later ones."""
    top, expert = out[:, :4].softmax(-1).max(-1)
    hot = F.one_hot(expert, 4)
    return mean(out * (top * ((hot.cumsum(0) * hot).sum(-1) <= len(out) // 5))[:, None])


def with_hook(out):
    out.register_hook(lambda gradient: gradient / gradient.norm())
    return mean(out)


COUPLED = [
    capacity,
    with_hook,
    lambda out: F.cross_entropy(out[:64] @ out[-64:].T, torch.arange(64).to(out.device)),
    lambda out: out.square().mean(1).topk(100)[0].mean(),
    lambda out: mean(out) + (out.abs().sum() - 0.1 * WIDTH * 4096).relu(),
    lambda out: mean(out).sqrt() + 0.01 * out.mean(0).norm(),
    lambda out: out.square().sum(),
]


def train(state, loss_of, backward_of, seed, rows, device="cpu", limit=lambda loss_fn: loss_fn):
    """Returns the gradients of the last step, which depend on the state that the earlier ones have left."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(one for _ in range(12) for one in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))).to(device)
    change, backward = state(model), backward_of(model)
    for _ in range(STEPS):
        backward(limit(lambda x: loss_of(model(x := change(x)) + x)), torch.randn(rows, WIDTH).to(device))
    return gradients(model).cpu()


def plain(model):
    return lambda loss_fn, batch: loss_fn(batch).backward()


def guarded(**options):
    return lambda model: oomwise.Guard(model, **options).backward


@pytest.mark.needs(torch="2.9")
@pytest.mark.variant(after=7)
@pytest.mark.parametrize("seed", range(42))
def test_by_default_every_step_is_spilled_bit_for_bit(seed, capfd):
    state, loss_of = [*PUT_BACK, *OUT_OF_REACH][seed % 14], COUPLED[(seed + seed // 14) % 7]
    with oomwise.simulated_gpu("1GiB"):
        expected = train(state, loss_of, plain, seed, 8192, "cuda")

    with oomwise.simulated_gpu(f"{random.Random(seed).choice([12, 14])}MiB"):
        found = train(state, loss_of, guarded(), seed, 8192, "cuda")

    assert torch.equal(found, expected) and "of activations to the host" in capfd.readouterr().err


@pytest.mark.parametrize("loss_of", COUPLED)
@pytest.mark.parametrize("repeatable", [False, True])
def test_no_batch_is_split_without_the_users_word(loss_of, repeatable):
    with pytest.raises(torch.OutOfMemoryError) as raised:
        train(lambda _: abs, loss_of, guarded(repeatable=repeatable), 0, 256, limit=lambda fn: refusing(fn, 128, len))

    note = raised.value.__notes__[-1]
    assert "pass separable=True to Guard: you promise" in note and ("pass repeatable=True" in note) != repeatable


def under_a_cap(state, seed, **options):
    """Returns the error of the gradients where there is nowhere to spill to, or None if the OOM was raised."""
    with Cap() as free:
        expected = train(state, mean, plain, seed, 512)
    with contextlib.suppress(torch.OutOfMemoryError), Cap(random.Random(seed).uniform(0.65, 0.99) * free.peak_bytes):
        return error_of(train(state, mean, guarded(**options), seed, 512), expected)


def failing_once(is_in_backward):
    failures = [1]

    def fail(*_):
        if failures and failures.pop():
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def limit(loss_fn):
        def limited(batch):
            loss = loss_fn(batch)
            loss.register_hook(fail) if is_in_backward else fail()
            return loss

        return limited

    return limit


@pytest.mark.parametrize("state", PUT_BACK)
def test_what_can_be_put_back_is_the_same_in_each_pass(state):
    expected = train(state, mean, plain, 0, 16)

    run_again = [train(state, mean, guarded(repeatable=True), 0, 16, limit=failing_once(late)) for late in (0, 1)]

    assert all(torch.equal(found, expected) for found in run_again)
    assert [under_a_cap(state, seed, repeatable=True) for seed in range(2)] == [0, 0]


@pytest.mark.parametrize("state", OUT_OF_REACH)
def test_a_pass_that_differs_is_never_used(state):
    for late in (0, 1):
        with pytest.raises(torch.OutOfMemoryError) as raised:
            train(state, mean, guarded(repeatable=True), 0, 16, limit=failing_once(late))

        assert "another loss than the first" in raised.value.__notes__[-1]
    assert under_a_cap(state, 0, repeatable=True) is None


@pytest.mark.parametrize("state", [*PUT_BACK, *OUT_OF_REACH])
def test_a_step_that_each_part_would_change_is_recomputed_in_place_of_a_split(state):
    assert under_a_cap(state, 1, separable=True) == (0 if state in PUT_BACK else None)


def test_a_count_that_no_loss_reads_is_named_and_not_counted_for_each_part():
    model = nn.Linear(4, 4)
    model.batches = 0

    def loss_fn(batch):
        model.batches += 1
        return mean(model(batch))

    with pytest.raises(torch.OutOfMemoryError) as raised:
        oomwise.Guard(model, separable=True).backward(refusing(loss_fn, 4, len), torch.ones(8, 4))

    assert "Each part would change `Linear.batches` again" in raised.value.__notes__[-1] and model.batches == 0


def test_a_lazy_module_stays_as_its_first_pass_made_it():
    model = nn.Sequential(nn.LazyLinear(4))

    oomwise.Guard(model, repeatable=True).backward(failing_once(True)(lambda x: mean(model(x))), torch.ones(2, 3))

    assert model[0].in_features == 3 and model[0].weight.grad.shape == (4, 3)
