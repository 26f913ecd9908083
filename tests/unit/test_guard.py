"""A `Guard` that may run a step again leaves the gradients of the plain step, wherever memory runs out."""

import collections.abc
import copy
import random
import re
import sys
import types
import weakref

import pytest
import torch
from guard_harness import (
    Cap,
    FailAt,
    Language,
    error_of,
    gradients,
    language_batch,
    oom,
    plain_gradients,
    refusing,
    tokens_in,
)
from torch import nn
from torch.nn import functional as F

import oomwise

EARLIER, BATCH = language_batch(seed=1), language_batch()
ACTIVATIONS_DOMINATE = language_batch(rows=8, length=96)
pytestmark = pytest.mark.usefixtures("quick_collections")


def repeating(model, **options):
    return oomwise.Guard(model, repeatable=True, **options)


def guarded_step(fault, reentrant, accumulates, most_rows=99, batch=BATCH, depth=1, **options):
    model = Language(reentrant, depth=depth)
    expected, expected_loss = plain_gradients(model, Language.loss, *[EARLIER] * accumulates, batch)
    if accumulates:
        model.loss(EARLIER).backward()
    guard = repeating(model, weight=tokens_in, **options)
    with fault:
        loss = guard.backward(refusing(model.loss, most_rows), batch)
    assert not loss.requires_grad
    return max(error_of(gradients(model), expected), error_of(loss, expected_loss))


@pytest.mark.variant(after=4)
@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_an_oom_at_every_operator(reentrant, accumulates):
    guarded_step(counter := FailAt(), reentrant, accumulates)

    errors = [guarded_step(FailAt(position), reentrant, accumulates) for position in range(counter.count)]

    assert len(errors) > 80 and max(errors) < 1e-5


@pytest.mark.variant
@pytest.mark.parametrize("reentrant", [True, None, False])
def test_an_oom_at_every_operator_of_a_step_in_parts(reentrant):
    guarded_step(counter := FailAt(), reentrant, True, most_rows=3, separable=True)

    positions = range(0, counter.count, 1 if reentrant else 5)  # the other two have several times the operators
    errors = [guarded_step(FailAt(one), reentrant, True, most_rows=3, separable=True) for one in positions]

    assert max(errors) < 1e-5


def test_several_ooms_anywhere_in_a_rescue():
    guarded_step(counter := FailAt(), True, True, most_rows=4, separable=True)
    generator = random.Random(0)

    faults = [FailAt(*generator.sample(range(counter.count), 3)) for _ in range(25)]

    assert max(guarded_step(fault, True, True, most_rows=4, separable=True) for fault in faults) < 1e-5


@pytest.mark.variant(after=4)
@pytest.mark.parametrize("separable", [True, False])
@pytest.mark.parametrize(("reentrant", "accumulates"), [(None, False), (None, True), (False, True), (True, True)])
def test_caps_from_a_quarter_of_the_peak(reentrant, accumulates, separable):
    options = {"batch": ACTIVATIONS_DOMINATE, "depth": 12 if reentrant is None else 6, "separable": separable}
    if separable is False and reentrant is not None:  # checkpointing has left less to save
        options["depth"], shares = 24, (0.6, 0.99)
    else:
        shares = (0.25, 0.4, 0.6, 0.8, 0.99)
    guarded_step(free := Cap(), reentrant, accumulates, **options)

    for share in shares:
        cap = Cap(share * free.peak_bytes)
        assert guarded_step(cap, reentrant, accumulates, **options) < 1e-5 and cap.failures, share


def test_a_single_huge_sample_is_recomputed_with_the_same_dropout(capfd):
    model, batch = Language(dropout=0.3, depth=8), language_batch(rows=1, length=512)
    torch.manual_seed(1)
    with Cap() as free:
        expected, _ = plain_gradients(model, Language.loss, batch)
    expected_next = torch.rand(1)

    torch.manual_seed(1)
    with Cap(0.35 * free.peak_bytes):
        repeating(model).backward(model.loss, batch)

    assert torch.equal(gradients(model), expected) and torch.rand(1) == expected_next
    assert "recomputed activations" in capfd.readouterr().err


def deep_net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(*(copy.deepcopy(one) for _ in range(6) for one in (nn.Linear(8, 8), *middle, nn.Tanh())))


def in_batch_negatives(model, batch):
    return F.cross_entropy(model(batch[0]).mean(1) @ model(batch[1]).mean(1).T, torch.arange(len(batch[0])))


def regression(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


COUPLED = {
    "BatchNorm": (deep_net(nn.BatchNorm1d(32)), regression),
    "running statistics": (deep_net(nn.InstanceNorm1d(32, track_running_stats=True)), regression),
    "in-batch negatives": (deep_net(nn.Dropout(0.1)), in_batch_negatives),
}


@pytest.mark.parametrize("name", COUPLED)
def test_rows_that_depend_on_each_other_are_recomputed(name, capfd):
    model, loss_of = COUPLED[name]
    twin, batch = copy.deepcopy(model), tuple(torch.randn(2, 16, 32, 8))
    torch.manual_seed(1)
    with Cap() as free:
        loss_of(twin, batch).backward()

    torch.manual_seed(1)
    with Cap(0.75 * free.peak_bytes):
        repeating(model).backward(lambda part: loss_of(model, part), batch)

    assert error_of(gradients(model), gradients(twin)) < 1e-6
    assert all(map(torch.equal, model.buffers(), twin.buffers()))
    line = capfd.readouterr().err
    assert "recomputed activations" in line and line.count("\n") == 1


def test_parts_that_are_seen_not_to_add_up_are_refused():
    model, batch = Language(), language_batch(rows=8)

    def summed(part):
        loss = model.loss(part) * tokens_in(part)
        if len(part["tokens"]) > 4:
            loss.register_hook(lambda _: refusing(None, 0)(part))
        return loss

    with pytest.raises(torch.OutOfMemoryError) as raised:
        oomwise.Guard(model, separable=True).backward(summed, batch)

    assert "do not add up" in raised.value.__notes__[-1] and all(one.grad is None for one in model.parameters())


def test_parts_whose_losses_cancel_are_not_refused():
    model, signs = nn.Linear(1, 1, bias=False), torch.tensor([[0.1], [0.2], [0.3], [0.4], [-0.7], [-0.3]])

    def loss_fn(part):
        loss = model(part).mean()
        loss.register_hook(lambda gradient: refusing(lambda _: gradient, 3, len)(part))
        return loss

    assert abs(oomwise.Guard(model, separable=True).backward(loss_fn, signs)) < 1e-6


def test_a_batch_that_could_not_be_rescued_does_not_slow_the_next():
    model, seen = Language(), []
    guard = oomwise.Guard(model, separable=True)
    with pytest.raises(torch.OutOfMemoryError):
        guard.backward(refusing(model.loss, 0), BATCH)

    guard.backward(refusing(model.loss, 99, seen=seen), BATCH)

    assert seen == [6]


def test_a_step_with_dropout_is_split_and_the_line_says_what_that_means(capfd):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
    loss_fn = refusing(lambda batch: F.mse_loss(F.dropout(model(batch), 0.5), batch), 4, len)

    oomwise.Guard(model, separable=True).backward(loss_fn, torch.randn(8, 5, 8))

    assert re.search(r"split its 8 rows into 2 parts, in .* s. A split is not bit-identical", capfd.readouterr().err)


def test_rows_without_labels_do_not_spoil_the_mean():
    batch = language_batch(rows=8)
    batch["targets"][:4] = -100

    assert guarded_step(FailAt(), None, False, most_rows=2, batch=batch, separable=True) < 1e-5


def test_a_known_shape_is_split_before_it_fails_and_short_batches_go_whole():
    model, seen = Language(), []
    guard = oomwise.Guard(model, weight=tokens_in, separable=True)
    limited = refusing(model.loss, 40, lambda batch: batch["tokens"].numel(), seen)
    guard.backward(limited, language_batch(8, 10))
    seen.clear()

    guard.backward(limited, language_batch(8, 10, seed=2))
    guard.backward(limited, language_batch(8, 5))

    assert seen == [40, 40, 40]


def test_only_the_users_word_allows_a_split():
    model, long_batch = Language(), language_batch(4, 60)
    expected, _ = plain_gradients(model, Language.loss, long_batch)
    limited = refusing(model.loss, 1)

    with pytest.raises(torch.OutOfMemoryError) as raised:
        repeating(model, weight=tokens_in).backward(limited, long_batch)
    oomwise.Guard(model, weight=tokens_in, separable=True).backward(limited, long_batch)

    assert "pass separable=True" in raised.value.__notes__[-1] and "repeatable" not in raised.value.__notes__[-1]
    assert error_of(gradients(model), expected) < 1e-5


def test_a_seed_that_a_kernel_saves_and_never_writes_does_not_stop_recomputation():
    junk, model, failures = iter(range(999)), deep_net(), [oom(), oom()]

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x, torch.full((2,), next(junk)).to(torch.uint64))
            return x * x

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient * context.saved_tensors[0]

    def loss_of(model, batch):
        return model[2:](Attention.apply(model[:2](batch))).sum()

    def loss_fn(batch):
        if failures:
            raise failures.pop()
        return loss_of(model, batch)

    expected, _ = plain_gradients(model, loss_of, inputs())
    repeating(model, separable=False).backward(loss_fn, inputs())

    assert torch.equal(gradients(model), expected)


@pytest.mark.variant
@pytest.mark.needs(trl="1.0")
def test_a_failed_pass_leaves_nothing_in_trls_offloading(monkeypatch):
    from trl.models.activation_offloading import OffloadActivations

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cpu"))
    monkeypatch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)
    model, offloading = deep_net(), OffloadActivations(use_pin_memory=False, use_streams=False)

    with offloading:
        oomwise.Guard(model, separable=True).backward(
            lambda x: refusing(torch.mean, 4, len)(model(x).square()), inputs()
        )
        assert offloading.tracker == {} and gradients(model).any()


def test_data_parallel_is_only_run_again():
    model = nn.DataParallel(deep_net())
    model.device_ids, model.src_device_obj, seen = [0, 1], torch.device("cpu"), []

    with pytest.raises(torch.OutOfMemoryError) as raised:
        repeating(model).backward(refusing(None, 4, len, seen), inputs())

    assert set(seen) == {16} and "Tried: releasing caches." in raised.value.__notes__[-1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("separable", [True, False])
def test_autocast_and_a_scaler(dtype, separable):
    model, scaler = Language(depth=8), torch.amp.GradScaler("cpu", init_scale=256)
    twin = copy.deepcopy(model)
    with Cap() as free, torch.autocast("cpu", dtype):
        scaler.scale(twin.loss(ACTIVATIONS_DOMINATE)).backward()
    guard = repeating(model, weight=tokens_in, scaler=scaler, separable=separable)

    for _ in range(2):
        model.zero_grad()
        with Cap(0.6 * free.peak_bytes), torch.autocast("cpu", dtype):
            loss = guard.backward(model.loss, ACTIVATIONS_DOMINATE)

        assert error_of(gradients(model), gradients(twin)) < (1e-6 if separable is False else 2e-2) and loss < 50


@pytest.mark.parametrize("separable", [True, False])
def test_a_compiled_model_stays_compiled(separable):
    model, calls = Language(), []
    expected, _ = plain_gradients(model, Language.loss, EARLIER, BATCH)

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *arguments: calls.append(1) or compiled(*arguments)

    compiled_loss = torch.compile(model.loss, backend=backend, fullgraph=True, dynamic=False)
    guard, failures = repeating(model, weight=tokens_in, separable=separable), [oom(), oom()]
    guard.backward(compiled_loss, EARLIER)

    def fail_twice(gradient):
        if failures:
            raise failures.pop()

    model.blocks[0][0].weight.register_hook(fail_twice)
    guard.backward(compiled_loss, BATCH)
    assert not failures and error_of(gradients(model), expected) < 1e-5
    calls.clear()
    guard.backward(compiled_loss, language_batch(rows=2))
    assert calls
    torch.compiler.reset()


@pytest.mark.parametrize("upstream", [False, True])
def test_tensors_outside_the_model_get_their_gradients_once(upstream):
    model, scale, inputs = deep_net(), torch.tensor(2.0, requires_grad=True), torch.randn(4, 8, requires_grad=True)

    def loss_fn(batch):
        return (model(batch) * scale - 1).square().mean()

    def all_gradients(step, fault):
        for one in (*model.parameters(), scale, inputs):
            one.grad = torch.ones_like(one)
        batch = inputs.exp() if upstream else inputs
        with fault:
            step(loss_fn, batch)
        return torch.cat([gradients(model), scale.grad[None], inputs.grad.flatten()])

    expected = all_gradients(lambda function, batch: function(batch).backward(), counter := FailAt())
    for position in range(counter.count - 20, counter.count, 2):
        found = all_gradients(repeating(model).backward, FailAt(position, position + counter.count))
        assert error_of(found, expected) < 1e-5


def test_a_loss_that_edits_its_batch():
    def loss_of(model, batch):
        inputs = batch.pop("inputs").mul_(2)
        return model(inputs).square().mean()

    model, inputs = deep_net(), torch.randn(8, 64, 8)
    with Cap() as free:
        expected, _ = plain_gradients(model, loss_of, {"inputs": inputs.clone()})

    for separable in (True, False):
        model.zero_grad()
        with Cap(0.8 * free.peak_bytes):
            repeating(model, separable=separable).backward(lambda x: loss_of(model, x), {"inputs": inputs.clone()})
        assert error_of(gradients(model), expected) < 1e-5


def test_a_loss_that_edits_the_samples_of_a_list_is_split_or_raises():
    def loss_of(model, batch):
        return model(torch.stack([sample.mul_(2) for sample in batch])).square().mean()

    model = deep_net()
    expected, _ = plain_gradients(model, loss_of, list(inputs().clone()))
    with Cap() as free:
        loss_of(copy.deepcopy(model), list(inputs()))

    with Cap(0.9 * free.peak_bytes):
        oomwise.Guard(model, separable=True).backward(lambda x: loss_of(model, x), [one.clone() for one in inputs()])

    assert error_of(gradients(model), expected) < 1e-5


def run_both_ways(model, loss_of, make_batches, share, **options):
    """The error of the last batch's gradients under a cap."""
    twin, guard = copy.deepcopy(model), repeating(model, **options)
    for plain_batch, batch in zip(make_batches(), make_batches(), strict=True):
        twin.zero_grad(), model.zero_grad()
        with Cap() as free:
            loss_of(twin, plain_batch).backward()
        with Cap(share * free.peak_bytes):
            guard.backward(lambda part: loss_of(model, part), batch)
    return error_of(gradients(model), gradients(twin))


def inputs(seed=0):
    return torch.randn(16, 64, 8, generator=torch.Generator().manual_seed(seed))


def test_a_rare_class_with_a_weight_of_its_own():
    weights = torch.tensor([1.0, 1, 10, 1, 1])

    def loss_of(model, batch):
        return F.cross_entropy(model(batch[0]).mean(1)[:, :5], batch[1], weights)

    def batches():
        return [(inputs(), torch.tensor([0, 1, 3, 4] * 3 + [0, 1, rare, 4])) for rare in (3, 2)]

    assert run_both_ways(deep_net(), loss_of, batches, 0.75) < 1e-5


def test_state_that_is_carried_in_an_attribute(capfd):
    def loss_of(model, batch):
        output, (hidden, cell) = model.rnn(model.net(batch), getattr(model, "carried", None))
        model.carried = hidden.detach(), cell.detach()
        return output.square().mean()

    model = nn.ModuleDict({"net": deep_net(*deep_net()[:8]), "rnn": nn.LSTM(8, 2, batch_first=True)})

    assert run_both_ways(model, loss_of, lambda: [inputs(0), inputs(1), inputs(2)], 0.8) == 0
    assert "recomputed activations" in capfd.readouterr().err


def test_a_gradient_penalty_is_split_every_time():
    def loss_of(model, batch):
        points = batch.clone().requires_grad_()
        return torch.autograd.grad(model(points).sum(), points, create_graph=True)[0].square().mean() * 1e4

    assert run_both_ways(deep_net(), loss_of, lambda: [inputs(0), inputs(1)], 0.6, separable=True) < 1e-5


class Rows(collections.abc.MutableMapping):
    def __init__(self, x):
        self.inner = {"x": x}

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __iter__(self):
        return iter(self.inner)

    __delitem__ = __len__ = None


class OneOf(tuple):
    def __new__(cls, first, unused):
        return super().__new__(cls, [first])


def halved_field(batch):
    batch.x = batch.x / 2
    return batch.x


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Rows, lambda batch: batch["x"]),
        (lambda x: OneOf(x, None), lambda batch: batch[0]),
        (lambda x: types.SimpleNamespace(x=x), halved_field),
        (torch.Tensor.numpy, lambda batch: torch.from_numpy(batch.__imul__(2))),
    ],
    ids=["mapping", "tuple", "object that is edited", "array that is edited"],
)
def test_batches_of_other_types_start_each_pass_as_they_came(make, read):
    def loss_of(model, batch):
        return model(read(batch)).square().mean()

    assert run_both_ways(deep_net(), loss_of, lambda: [make(inputs())], 0.75) < 1e-5


def test_a_forward_pass_that_cannot_be_repeated_is_not_recomputed():
    model, scales, failures = deep_net(), iter(range(1, 99)), [oom(), oom()]

    def loss_fn(batch):
        if failures:
            raise failures.pop()
        return model(batch * next(scales)).square().mean()

    with pytest.raises(torch.OutOfMemoryError) as raised:
        repeating(model).backward(loss_fn, torch.randn(1, 8))

    assert "other values than the first" in raised.value.__notes__[-1]


def test_when_nothing_fits_the_first_error_names_the_sample():
    model, errors = deep_net(), []
    samples = [torch.randn(900 if row == 5 else 3 + row, 8) for row in range(8)]

    def loss_fn(batch):
        if sum(map(len, batch)) > 500:
            errors.append(oom())
            raise errors[-1]
        return torch.stack([model(sample).square().mean() for sample in batch]).mean()

    guard = oomwise.Guard(model, separable=True)
    for _ in range(2):
        errors.clear()
        with pytest.raises(torch.OutOfMemoryError) as raised:
            guard.backward(loss_fn, samples)

        where, note = raised.value.__notes__
        assert raised.value is errors[0] and "in loss_fn" in where
        assert "sample 5 of the batch" in note and "900 × 8" in note and "in memory, splitting it" in note
        assert all(one.grad is None for one in model.parameters())


@pytest.mark.parametrize("repeatable", [False, True])
def test_other_errors_pass_through_even_while_an_oom_is_handled(repeatable):
    model, seen, error = Language(), [], RuntimeError("shapes do not match")

    def broken(batch):
        seen.append(batch)
        raise error

    try:
        raise oom()
    except torch.OutOfMemoryError:
        with pytest.raises(RuntimeError) as raised:
            oomwise.Guard(model, repeatable=repeatable).backward(broken, BATCH)

    assert raised.value is error and not hasattr(error, "__notes__") and len(seen) == 1 and seen[0] is BATCH


def test_an_optimizer_that_steps_in_backward_is_never_run_twice():
    model, steps = deep_net(), []
    optimizer = torch.optim.SGD(model[-2].parameters(), lr=0.1)
    model[-2].weight.register_post_accumulate_grad_hook(lambda _: steps.append(optimizer.step()))

    def fail(_):
        raise oom()

    model[0].weight.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        repeating(model).backward(lambda batch: model(batch).sum(), torch.randn(4, 8))

    assert len(steps) == 1 and "an optimizer steps during" in raised.value.__notes__[-1]


def test_an_error_wrapped_by_data_parallel_counts():
    model, failures = Language(), [1]

    def loss_fn(batch):
        if failures and failures.pop():
            try:
                raise oom()
            except RuntimeError:
                torch._utils.ExceptionWrapper(where="in replica 0 on device 0").reraise()
        return model.loss(batch)

    assert repeating(model).backward(loss_fn, BATCH) == model.loss(BATCH)


def test_rescues_leave_nothing_behind():
    model = Language(depth=4)
    guard = repeating(model, weight=tokens_in)
    with Cap() as free:
        model.loss(ACTIVATIONS_DOMINATE).backward()
    levels = []

    with Cap(0.5 * free.peak_bytes) as cap:
        for _ in range(6):
            guard.backward(model.loss, ACTIVATIONS_DOMINATE)
            levels.append(sum(cap.live.values()))

    reference = weakref.ref(guard)
    del guard
    assert max(levels) <= 8 and reference() is None
    assert not any(one._post_accumulate_grad_hooks for one in model.parameters())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: oomwise.Guard(lambda x: x), "pass the torch.nn.Module"),
        (lambda: oomwise.Guard(Language(), take_rows=len), "both count_rows= and take_rows="),
        (lambda: oomwise.Guard(Language()).backward(lambda _: (1, 2), BATCH), "returned a tuple"),
        (lambda: oomwise.Guard(type("DeepSpeedEngine", (nn.Module,), {})(), repeatable=True), "under DeepSpeed"),
        (lambda: oomwise.protect(Language()), "or nothing to protect a loop"),
    ],
)
def test_bad_input_gets_one_line(make, message):
    with pytest.raises(oomwise.OomwiseError, match=message):
        make()


@pytest.mark.variant
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_a_real_allocator_failure_is_survived_and_diagnosed(project):
    result = project.run("""
        import resource, psutil, torch, oomwise
        from torch import nn
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 1))
        sgd, guard = torch.optim.SGD(net.parameters(), lr=0), oomwise.Guard(net, separable=True)
        loss_fn = lambda batch: (net(batch) - 1).square().mean()
        long_batch = torch.randn(32, 1024, 8)
        for part in long_batch.split(1):
            (loss_fn(part) / 32).backward()
        expected = net[0].weight.grad.clone()
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 300 * 2**20, -1))
        for batch in [torch.randn(32, 8, 8)] * 6 + [long_batch]:
            sgd.zero_grad()
            guard.backward(loss_fn, batch)
            sgd.step()
        print(float((net[0].weight.grad - expected).norm() / expected.norm()))
    """)

    assert float(result.stdout) < 1e-5 and "batch 7 ran out of memory" in result.stderr
    assert (result.causes, result.finding["where"], result.report["out_of_memory"]) == (["long-batch"], "host", False)
    assert [(record["step"], record["number"]) for record in result.records("rescue")] == [(6, 1)]
