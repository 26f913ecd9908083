"""Protection never changes a job that worked, and a rescue that fails leaves no part of its batch in the gradients."""

import contextlib
import copy
import io
import logging

import pytest
import torch
from guard_harness import gradients, oom
from harness import MIB
from plain_loops import Tower, rows
from protecting import protected
from torch import nn

import oomwise
from oomwise.cures import gradient_backup
from oomwise.cures.spill import spilling
from oomwise.probe import accelerators

pytestmark = [pytest.mark.needs(torch="2.9"), pytest.mark.usefixtures("quick_collections")]


@pytest.mark.parametrize("options", [None, {}, {"repeatable": True}])
def test_weights_can_still_be_swapped(options, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # as under FSDP2
    net, head = nn.Linear(64, 4), nn.Linear(4, 1)
    guard = oomwise.Guard(net, **options or {})
    with protected(2**30):
        for _ in range(2):
            head(net(rows(2))).sum().backward() if options is None else guard.backward(
                lambda x: head(net(x)).sum(), rows(2)
            )

    assert {one.weight.dtype for one in nn.Sequential(net, head).to(torch.bfloat16)} == {torch.bfloat16}


def _saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _assigned(state):
    spilling.stop_spilling()
    weight = torch.ones(1).cuda()
    weight.data = state["exp_avg"]
    return weight


USES_OF_STATE = {
    "a view": lambda state: state["exp_avg"].view(-1),
    "its data": lambda state: state["exp_avg"].data,
    "an operand": lambda state: torch.cat([state["exp_avg"]]).add_(other=state["exp_avg_sq"]),
    "another tensor's data": _assigned,
    "a copy": lambda state: copy.deepcopy(state)["exp_avg"],
    "a checkpoint": lambda state: _saved_and_loaded(state)["exp_avg"].cuda(),
}


@pytest.mark.variant(after=2)
@pytest.mark.parametrize("use", USES_OF_STATE)
def test_the_job_never_sees_its_optimizers_state_on_the_host(use):
    def train(spilled):
        torch.manual_seed(0)
        net, kept = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).cuda(), None
        adam = torch.optim.Adam(net.parameters())
        for _ in range(3):
            adam.zero_grad()
            net(torch.randn(8, 512).cuda()).square().mean().backward()
            adam.step()
            with torch.no_grad():
                net(torch.randn(8, 512).cuda()).new_zeros(5 * MIB)
            spilled.append(accelerators.spilled.bytes)
            kept = USES_OF_STATE[use](adam.state[net[0].weight]) if kept is None else kept.zero_()
        assert type(kept) is torch.Tensor and kept.is_cuda
        return torch.cat([one.detach().flatten().cpu() for one in net.parameters()])

    with oomwise.simulated_gpu("1GiB"):
        expected = train([])
    with protected(34 * MIB):
        found = train(spilled := [])

    assert spilled[0] and torch.equal(found, expected)


def test_a_model_that_holds_its_guard_can_be_copied():
    net = nn.Linear(2, 2)
    net.guard = oomwise.Guard(net, repeatable=True)

    twin = copy.deepcopy(net)
    twin.guard.backward(lambda x: twin(x).sum(), torch.ones(1, 2))

    assert twin.bias.grad.tolist() == [1, 1] and net.bias.grad is None


def test_room_beforehand_costs_a_job_that_fits_nothing(capfd):
    with protected(44 * MIB):
        hidden, nodes = nn.Linear(64, 64).cuda()(rows(16384)), torch.zeros(16384, 1, dtype=torch.long).cuda()
        hidden.new_zeros(8, 64).scatter_add_(0, nodes.expand(-1, 64), hidden.tanh()).sum().backward()

    assert "oomwise: step" not in capfd.readouterr().err


def accelerates_finder(step, largest=4096):
    from accelerate.utils import find_executable_batch_size

    return find_executable_batch_size(lambda batch_size: step(batch_size) or batch_size, largest)()


def lightnings_finder(step):
    import lightning

    class Module(lightning.LightningModule):
        batch_size = 1

        def training_step(self, batch, index):
            step(len(batch))

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.zeros(2**14), self.batch_size)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1)])

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False)
    return lightning.pytorch.tuner.Tuner(trainer).scale_batch_size(Module(), init_val=512, steps_per_trial=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.variant(after=2)
@pytest.mark.parametrize("finder", [accelerates_finder, lightnings_finder])
@pytest.mark.parametrize("options", [None, {"separable": True}, {}])
def test_a_batch_finder_picks_the_same_size(finder, options, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path), caplog.set_level(logging.ERROR)

    def step(count, options=None):
        net = nn.Sequential(*(one for _ in range(30) for one in (nn.Linear(64, 64), nn.Tanh()))).cuda()
        if options is None:
            net(rows(count)).mean().backward()
        else:
            oomwise.Guard(net, **options).backward(lambda x: net(x).mean(), rows(count))

    with oomwise.simulated_gpu("24MiB"):
        expected = finder(step)
    with protected(24 * MIB):
        assert finder(lambda count: step(count, options)) == expected < 4096


def test_the_last_size_that_a_finder_can_try_is_rescued():
    with protected(24 * MIB):
        assert accelerates_finder(lambda _: Tower(12).cuda()(rows()).mean().backward(), largest=2) == 1


@pytest.mark.parametrize("is_copied", [True, False])
@pytest.mark.parametrize("options", [None, {}, {"repeatable": True}, {"separable": True}])
def test_a_failed_rescue_leaves_no_part_of_its_batch_in_the_gradients(options, is_copied, monkeypatch):
    monkeypatch.setattr(gradient_backup, "_MOST_COPIED_BYTES", MIB * is_copied)

    def loss_fn(x):
        hidden = net[0](x)
        if x.amax() > 99:  # the last layer has its gradient by then
            hidden.register_hook(lambda gradient: gradient.new_empty(2**30))
        return (net[1](hidden) * scale).mean() + (late.sum() if len(x) > 2 else 0)

    def step(batch):
        loss_fn(batch).backward() if options is None else guard.backward(loss_fn, batch)

    with protected(64 * MIB):
        net = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 4)).cuda()
        scale, late = (torch.ones(1, device="cuda", requires_grad=True) for _ in range(2))
        guard, _ = oomwise.Guard(net, **options or {}), torch.optim.SGD(net.parameters())
        step(rows(2))
        earlier = torch.cat([gradients(net), scale.grad])
        with pytest.raises(torch.OutOfMemoryError) as raised:
            step(torch.cat([rows(7), rows(1) + 999]))
        found = torch.cat([gradients(net), scale.grad])

    is_kept = is_copied and options != {"separable": True}  # that is never ready for an OOM, so it has no copy
    assert torch.equal(found, earlier * is_kept) and late.grad is None
    assert ("all gradients are now zero" in "".join(raised.value.__notes__)) != is_kept


def test_an_oom_in_the_graph_that_made_the_batch_leaves_no_gradient():
    def fail(_):
        raise oom()

    before, net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2)
    before[0].weight.register_hook(fail)

    with pytest.raises(torch.OutOfMemoryError) as raised:
        oomwise.Guard(net, repeatable=True).backward(lambda x: net(x).sum(), before(torch.ones(1, 2)))

    assert "the code that made the batch" in raised.value.__notes__[-1]
    assert all(one.grad is None for one in (*before.parameters(), *net.parameters()))


def test_a_step_whose_earlier_gradients_were_lost_is_not_run_again(monkeypatch):
    monkeypatch.setattr(spilling, "compact_gradients", lambda *_: False)
    monkeypatch.setattr(spilling.device_memory, "limit_bytes", lambda *_: 2**40)

    with oomwise.simulated_gpu("24MiB"), pytest.raises(torch.OutOfMemoryError) as raised:
        net = nn.Linear(64, 64).cuda()
        oomwise.Guard(net, repeatable=True).backward(lambda x: net(x).repeat(99, 1).sum(), rows())

    assert "are now None.\n" in raised.value.__notes__[-1]


@pytest.mark.parametrize("is_in_backward", [False, True])
def test_with_nowhere_to_spill_the_step_runs_once_and_the_error_names_both_options(is_in_backward):
    net, calls = nn.Linear(2, 2), []

    def fail(*_):
        raise oom()

    def loss_fn(batch):
        calls.append(batch)
        hidden = batch.requires_grad_() * 2
        hidden.register_hook(fail) if is_in_backward else fail()
        return net(hidden).sum()

    with pytest.raises(torch.OutOfMemoryError) as raised:
        oomwise.Guard(net).backward(loss_fn, torch.ones(4, 2))

    [note] = raised.value.__notes__
    assert len(calls) == 1 and net.weight.grad is None and "spilling needs a GPU" in note
    assert "pass repeatable=True to Guard: you promise" in note and "pass separable=True to Guard: you promise" in note


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_guarded_step_that_was_not_ready_says_so_unless_it_may_run_again(repeatable, monkeypatch):
    monkeypatch.setattr(spilling, "has_spilled_activations", bool)  # an earlier test's error may still hold some

    def loss_fn(x):
        x = net(x)
        for _ in range(depth):
            x = x.tanh()
        return x.mean()

    notes = []
    with oomwise.simulated_gpu("128MiB"):
        net = nn.Linear(64, 64).cuda()
        guard = oomwise.Guard(net, repeatable=repeatable)
        for depth in (1, 1, 1, 1, 160, 160):  # noqa: B007
            with contextlib.ExitStack() as stack:
                stack.push(lambda _, error, __: notes.extend(getattr(error, "__notes__", [])) or True)
                guard.backward(loss_fn, rows())

    assert ["was not ready to spill" in note for note in notes] == [True] * (not repeatable)
