"""Under `protect()`, a loop on a simulated GPU that is too small for it gives the very same numbers."""

import concurrent.futures
import contextlib
import functools
import gc
import itertools
import re

import pytest
import torch
from guard_harness import FailAt
from harness import MIB
from plain_loops import Tower, adversarial, contrastive, results, rows
from protecting import protected
from torch import nn

import oomwise
from oomwise._torch import interception
from oomwise.cures.spill import host_room, spilling, transfer
from oomwise.cures.spill.any_loop import LoopProtection
from oomwise.probe import accelerators

pytestmark = [pytest.mark.needs(torch="2.9"), pytest.mark.usefixtures("quick_collections")]


def with_room(train):
    with oomwise.simulated_gpu("8GiB"):
        return train(), torch.cuda.max_memory_allocated()


LOOPS = {
    "BatchNorm, dropout, negatives and hooks": functools.partial(contrastive, 24),
    "two optimizers": adversarial,
    "autocast and accumulation": functools.partial(contrastive, 40, autocast=True, accumulation=2),
    "reentrant checkpoints": functools.partial(contrastive, 64, reentrant=True),
    "checkpoints": functools.partial(contrastive, 64, reentrant=False),
}


@pytest.mark.variant(after=2)
@pytest.mark.parametrize("name", LOOPS)
def test_a_third_of_the_peak_is_enough(name, capfd):
    expected, peak_bytes = with_room(LOOPS[name])

    with protected(peak_bytes / 3):
        found = LOOPS[name]()

    said = re.sub(r"\Aoomwise: malloc held .*\n", "", capfd.readouterr().err)  # earlier tests may have left it that
    assert torch.equal(found, expected) and accelerators.spilled.bytes == 0
    assert re.match(r"oomwise: step \d+ ran out of memory; moved \d+ MiB of activations to the host, which", said)


def failing_allocation(monkeypatch, position):
    """As on the card, the operator has drawn its random numbers and changed its statistics by then."""
    device, taken = accelerators.simulated.device, []
    take = device._take_block

    def take_block(size_bytes):
        if device.operator_handler:
            taken.append(size_bytes)
            if position == len(taken):
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        return take(size_bytes)

    monkeypatch.setattr(device, "_take_block", take_block)
    return taken


def test_an_oom_at_every_operator(monkeypatch):
    train = functools.partial(contrastive, 1, counts=[2048])
    expected, _ = with_room(train)
    with protected(2**30):
        taken = failing_allocation(monkeypatch, -1)
        train()

    def differs(position):
        with protected(2**30):
            failing_allocation(monkeypatch, position)
            return not torch.equal(train(), expected)

    assert len(taken) > 40 and list(filter(differs, range(1, len(taken) + 1))) == []


def wide_training(use_closure=False):
    """Adam's state is half of the peak, and the last batch's one large result leaves no room for it."""
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(2560, 2560, bias=False) for _ in range(2))).cuda()
    adam, losses = torch.optim.Adam(net.parameters(), fused=True), []

    def closure(count):
        adam.zero_grad()
        hidden = net(torch.randn(count, 2560, device="cuda"))
        with torch.no_grad():
            scale = hidden.repeat(700, 1).amax() if count > 4 else 1
        (loss := (hidden * scale).mean()).backward()
        losses.append(loss.item())

    for count in (4, 16, 4):
        adam.step(functools.partial(closure, count)) if use_closure else (closure(count), adam.step())
    assert all(one["exp_avg"].is_cuda for one in adam.state.values())
    return results(losses, net)


@pytest.mark.variant(after=1)
@pytest.mark.parametrize("use_closure", [False, True])
def test_the_optimizers_state_goes_after_the_activations_and_is_back_for_the_step(use_closure, capfd):
    expected, _ = with_room(wide_training)

    with protected(240 * MIB):
        found = wide_training(use_closure)

    assert torch.equal(found, expected) and "of optimizer state to the host" in capfd.readouterr().err


@pytest.mark.variant
def test_gradients_that_pin_large_blocks_are_packed_together(monkeypatch):
    def train():
        torch.manual_seed(0)
        widths = [64, 128, 256, 512, 512, 512]
        convolutions = (nn.Conv2d(a, b, 3, 2 - (a == 512), 1) for a, b in itertools.pairwise(widths))
        stem = nn.Conv2d(3, 64, 3, 1, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)
        net = nn.Sequential(*stem, *(one for each in convolutions for one in (each, nn.ReLU()))).cuda()
        adam = torch.optim.Adam(net.parameters())
        for _ in range(2):
            adam.zero_grad()
            net(torch.randn(12, 3, 112, 112).cuda()).square().mean().backward()
            adam.step()
        return results([], net)

    expected, _ = with_room(train)
    with protected(200 * MIB):
        assert torch.equal(train(), expected)
    monkeypatch.setattr(spilling, "compact_gradients", lambda *_: True)
    with protected(200 * MIB), pytest.raises(torch.OutOfMemoryError):
        train()


def test_it_is_ready_only_in_the_steps_that_may_run_out():
    net, ready, ballast = Tower(2), [], []
    net.register_forward_hook(lambda *_: ready.append(int(spilling.Spilling.current is not None)))
    with protected(200 * MIB):
        sgd = torch.optim.SGD(net.cuda().parameters())
        for step, count in enumerate([2048] * 4 + [1024, 4096, 3000, 2048]):
            ballast += [torch.empty(150 * MIB, dtype=torch.uint8, device="cuda")] if step == 7 else []
            net(rows(count)).mean().backward()
            sgd.step()

    assert ready == [1, 1, 1, 0, 0, 1, 0, 1] and spilling.Spilling.current is None


@pytest.mark.parametrize("what", ["an activation", "a weight"])
def test_a_change_in_place_still_raises(what):
    with protected(24 * MIB):
        net = Tower(12).cuda()
        output = net(rows()).exp()
        with torch.no_grad():
            (output if what == "an activation" else net.blocks[1][0].weight).add_(1)

        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


def test_what_the_job_holds_stays_and_a_kept_graph_can_run_again():
    with protected(24 * MIB):
        net, held = Tower(12).cuda(), []
        net.blocks[0][2].register_forward_hook(lambda *call: held.append(call[2]))
        loss, weight = net(rows()).square().mean(), net.blocks[0][0].weight
        assert accelerators.spilled.bytes > 10 * MIB and held[0].is_cuda

        first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))

        assert torch.equal(first, second)


def test_it_gives_way_to_torch_func_and_to_hooks_and_keeps_a_weights_attributes():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(weight)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0].scale, None

    with protected(2**30):
        net, packed = nn.Linear(2, 2).cuda(), []
        sgd, net.weight.scale = torch.optim.SGD(net.parameters()), 3
        with torch.autograd.graph.saved_tensors_hooks(lambda one: packed.append(one) or one.detach(), lambda one: one):
            output = net(torch.ones(1, 2).cuda())
        count = len(packed)
        Scaled.apply(output, net.weight).sum().backward()

        assert torch.func.grad(torch.square)(torch.tensor(2.0)) == 4 and net.bias.grad.tolist() == [3, 3]
        assert len(packed) == count > 0
        sgd.step()


def test_a_saved_input_keeps_its_attributes_and_follows_its_data_also_after_the_step():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0].scale

    def gradient():
        torch.manual_seed(0)
        net, other = nn.Linear(64, 64).cuda(), torch.optim.SGD([torch.zeros(1)])
        hidden = net(rows())
        hidden.scale = 3
        loss = Scaled.apply(hidden).sin().sum() + hidden.square().sum()
        hidden.data = hidden.data.sign()
        other.step()
        del hidden
        return torch.autograd.grad(loss, net.bias)[0].cpu()

    expected, _ = with_room(gradient)
    with protected(2**30):
        assert torch.equal(gradient(), expected)


def grows(change):
    """After five small steps the inputs stay the same, and the need is ten times as large."""
    net = Tower(12 if change == "unfreezes" else 1).cuda()
    net.blocks[:-1].requires_grad_(False)
    sgd = torch.optim.SGD(net.parameters())
    for step in range(6):
        if step == 5:
            net.requires_grad_(True)
        for retries in (1, 0) if (change, step) == ("adds a loss", 5) else (0,):
            with contextlib.suppress(*[torch.OutOfMemoryError] * retries):
                x = None  # frees the failed try
                x = rows()
                for _ in range(30 if (change, step) == ("unrolls", 5) else 1):
                    x = net(x)
                for _ in range(90 if (change, step) == ("adds a loss", 5) else 0):
                    x = x.tanh()
                x.mean().backward()
        sgd.step()


@pytest.mark.parametrize("change", ["unfreezes", "unrolls", "adds a loss"])
def test_a_need_that_grows_on_the_same_input_is_met_in_any_thread(change, capfd):
    def train():
        with protected(48 * MIB):
            grows(change)

    with protected(2**30), torch.no_grad():
        nn.Linear(2, 2).cuda()(torch.ones(2).cuda())
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(train).result()

    assert "of activations to the host" in capfd.readouterr().err


def test_the_spilled_state_of_a_deleted_optimizer_goes_with_it():
    with protected(160 * MIB):
        net = nn.Linear(2560, 2560, bias=False).cuda()
        adam = torch.optim.Adam(net.parameters(), fused=True)
        net(torch.ones(2560).cuda()).sum().backward()
        adam.step()
        with pytest.raises(torch.OutOfMemoryError):
            net(torch.ones(2560).cuda().expand(2**16, -1))
        assert accelerators.spilled.bytes == 50 * MIB

        del adam
        gc.collect()

        assert accelerators.spilled.bytes == 0


def test_a_full_host_gives_the_oom_with_what_was_tried(monkeypatch):
    monkeypatch.setattr(host_room, "_read_room_bytes", lambda: 16 * MIB - 2 * accelerators.spilled.bytes)
    monkeypatch.setattr(transfer, "_room", host_room.HostRoom())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")

    with protected(24 * MIB), pytest.raises(torch.OutOfMemoryError) as raised:
        contrastive()

    assert "no room for more. It had released caches and moved 8 MiB of activations" in raised.value.__notes__[-1]


@pytest.mark.parametrize("name", ["index_add_", "exp_", "add into its input", "an extension's"])
def test_an_operator_that_may_have_changed_something_is_not_run_again(name):
    table, aten, runs = torch.zeros(8), torch.ops.aten, []
    op, args, kwargs = {
        "index_add_": (aten.index_add_.default, (table, 0, torch.tensor([5]), torch.ones(1)), {}),
        "exp_": (aten.exp_.default, (table,), {}),
        "add into its input": (aten.add.out, (table[:4], table[4:]), {"out": table[:4]}),
        "an extension's": (torch.ops.quantized.add.default, (table, table, 1.0, 0), {}),
    }[name]

    def run(meets_inner=False):
        runs.append(meets_inner)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(torch.OutOfMemoryError):
        spilling.Spilling().run_operator(op, args, kwargs, run)

    assert runs == [True]


def test_the_kernel_of_a_custom_operator_runs_once_and_its_result_gets_room():
    runs = []

    @torch.library.custom_op("oomwise_tests::widen", mutates_args=())
    def widen(x: torch.Tensor) -> torch.Tensor:
        runs.append(1)
        return x.new_ones(5 * MIB)

    with protected(44 * MIB):
        loss = Tower(12).cuda()(rows()).mean()
        earlier_bytes = accelerators.spilled.bytes
        wide = widen(torch.ones(1).cuda())

        assert runs == [1] and wide.is_cuda and accelerators.spilled.bytes > earlier_bytes
        loss.backward()


@pytest.mark.parametrize("has_key", [True, False])
def test_operators_are_met_beneath_the_jobs_modes_and_the_key_changes_no_formula(has_key, monkeypatch):
    def gradient():
        x = torch.linspace(0.5, 1.5, 99, requires_grad=True)
        return torch.autograd.grad(x.cumprod(0).prod() + x.prod(), x)[0]

    seen, expected = [], gradient()
    monkeypatch.setattr(spilling.Spilling, "run_operator", lambda _, op, *call: seen.append(op) or call[-1]())
    if not has_key:
        monkeypatch.setattr(
            spilling, "_interceptor", functools.cache(lambda: interception._BottomMode(spilling._handle_operator))
        )
    spiller = spilling.Spilling()

    with FailAt() as own:
        spiller.start()
    found = gradient()
    with own:
        spiller.stop()
    count = len(seen)

    assert torch.ops.aten.prod.default in seen and own.count == 0
    assert torch.equal(found, expected) if has_key else torch.allclose(found, expected)
    assert torch.equal(gradient(), expected) and len(seen) == count


@pytest.mark.parametrize("name", ["DeepSpeedEngine", "DataParallel"])
def test_what_it_cannot_follow_is_named_once(name, capfd):
    base = nn.DataParallel if name == "DataParallel" else nn.Sequential
    model, loop = type(name, (base,), {})(nn.Linear(2, 2)), LoopProtection(lambda: True)
    model.device_ids = [0, 1]

    with oomwise.simulated_gpu("1GiB"):
        for _ in range(2):
            loop.call_started(model, (), {})

    assert capfd.readouterr().err.count(f"oomwise: {name.removesuffix('Engine')} ") == 1 and loop.step is None


@pytest.mark.parametrize("repeatable", [False, True])
def test_guard_spills_in_place_and_calls_the_loss_function_once(repeatable, capfd):
    calls = []

    def step(backward_of):
        torch.manual_seed(0)
        net = Tower(16).cuda()
        backward = backward_of(net)
        for _ in range(2):
            backward(lambda batch: calls.append(1) or net(batch).square().mean(), rows())
        return torch.cat([one.grad.flatten() for one in net.parameters()]).cpu()

    expected, peak_bytes = with_room(lambda: step(lambda _: lambda loss_of, batch: loss_of(batch).backward()))
    with oomwise.simulated_gpu(peak_bytes // 3):
        found = step(lambda net: oomwise.Guard(net, repeatable=repeatable).backward)

    said = capfd.readouterr().err
    assert torch.equal(found, expected) and said.count("of activations to the host, which") == 2 and len(calls) == 4
