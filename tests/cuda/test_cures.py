"""The cures on CUDA, apart from Guard."""

import json
import sys
import textwrap

import pytest
from script_parts import LLAMA

# `driver_has_started` asks the driver itself, which fails every call before `cuInit`.
START = """
import ctypes, json, os, torch, oomwise
def driver_has_started():
    return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
"""


def printed(project, source, *before, env=None):
    """Runs the script, and returns its last line as JSON and its standard error."""
    done = project.call([sys.executable, *before, project.write(START + textwrap.dedent(source))], env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.mark.gpu
def test_trials_train_whatever_the_parent_has_done(project):
    source = """
        from oomwise.cures.trials import forking

        def trial():
            torch.ones(3, device="cuda", requires_grad=True).sum().backward()
            return os.getppid()

        def in_a_fork(function):
            reading, writing = os.pipe()
            if not os.fork():
                try:
                    os.write(writing, json.dumps(function()).encode())
                finally:
                    os._exit(0)
            os.close(writing)
            answer = json.loads(os.read(reading, 4096))
            os.wait()
            return answer

        def after(deed):
            exec(deed)
            if not forking.can_use_devices_after_fork():
                return "fresh"
            return "fork" if oomwise.isolated(trial)() == os.getpid() and not driver_has_started() else "spoilt"

        found = {deed: in_a_fork(lambda: after(deed)) for deed in DEEDS}
        torch.cuda.is_available()
        found["in a fork of such a process"] = in_a_fork(lambda: after(""))
        print(json.dumps([found, [oomwise.isolated(trial)() != os.getpid() for _ in range(2)]]))
    """
    expected = {
        "": "fork",
        "torch.manual_seed(0); torch.cuda.device_count()": "fork",
        "os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'; torch.cuda.is_available()": "fork",
        "forking.preload(['asks_at_import'])": "fork",
        "torch.cuda.is_available()": "fresh",
        "torch.accelerator.is_available()": "fresh",
        "torch.ones(1, requires_grad=True).backward()": "fresh",
        "torch.ones(1).pin_memory()": "fresh",
        "ctypes.CDLL('libcuda.so.1').cuInit(0)": "fresh",
    }
    project.write("import torch\ntorch.cuda.is_available()", "asks_at_import.py")

    found, _ = printed(project, source.replace("DEEDS", repr(list(expected))))

    assert found == [expected | {"in a fork of such a process": "fresh"}, [True, True]]


@pytest.mark.gpu(values=True)
def test_trials_use_the_parents_tensors(project):
    source = """
        values = torch.ones(3, device="cuda")
        print([oomwise.isolated(lambda scale: float((values * scale).sum()))(scale) for scale in (1, 2)])
    """

    assert printed(project, source)[0] == [3, 6]


# A generator's seed and offset decide every number that it draws.
DRAWS = """
def draw(seed=None, on_the_card=True):
    if seed is not None:
        torch.manual_seed(seed)
    if on_the_card:
        for index in range(torch.cuda.device_count()):
            for _ in range(index + 1):
                torch.rand(1000, device=index)
        return [[one.initial_seed(), one.get_offset()] for one in torch.cuda.default_generators]

def study(wrap):
    trial, state = wrap(draw), torch.tensor([7, 40]).view(torch.uint8)
    torch.manual_seed(1)
    torch.cuda.manual_seed(2)
    found = [trial(), trial(on_the_card=False), trial(), trial(3), trial(), trial(4, on_the_card=False), trial()]
    torch.cuda.set_rng_state(state, 0)
    found.append(trial())
    torch.cuda.manual_seed(5)
    return [*found, trial()]
"""


@pytest.mark.parametrize(
    "devices",
    [pytest.param(2, marks=pytest.mark.gpu(devices=2)), pytest.param(1, marks=[pytest.mark.gpu, pytest.mark.variant])],
)
def test_trials_draw_the_numbers_that_plain_calls_draw(project, devices):
    source = """
        forked, fresh = study(oomwise.isolated), study(lambda function: oomwise.isolated(function, fresh=True))
        was_started = driver_has_started()
        in_the_parent = [torch.cuda.get_rng_state(index) for index in range(len(fresh[-1]))]
        plain, after_the_parent = study(lambda function: function), study(oomwise.isolated)
        torch.cuda.set_device(torch.cuda.device_count() - 1)
        torch.set_default_device("cuda")
        place = lambda: str(torch.rand(1).device)
        places = [place(), oomwise.isolated(place)()]
        in_the_parent = [state.view(torch.int64).tolist() for state in in_the_parent]
        print(json.dumps([plain, forked, fresh, after_the_parent, in_the_parent, was_started, places]))
    """

    (plain, *isolated, in_the_parent, was_started, places), _ = printed(project, DRAWS + textwrap.dedent(source))

    assert isolated == [plain] * 3 and in_the_parent == plain[-1] and len(plain[0]) >= devices
    assert plain[0] != plain[2] and not was_started
    assert places == [f"cuda:{len(plain[0]) - 1}"] * 2


@pytest.mark.gpu
def test_a_checkpoint_leaves_everything_on_its_device_and_lengths_may_be_there(project):
    source = """
        class Average:
            def __init__(self, model):
                self.weights = [weight.detach().clone() for weight in model.parameters()]
            def state_dict(self):
                return {"weights": self.weights}
            def load_state_dict(self, state):
                self.weights = state["weights"]

        def training(rate):
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, device="cuda") for _ in range(4)))
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            optimizer.param_groups[0]["lr"] = torch.tensor(rate).cuda()
            return {"model": model, "optimizer": optimizer, "average": Average(model)}

        saved, resumed = training(0.5), training(0.25)
        for weight in saved["model"].parameters():
            weight.grad = torch.ones_like(weight)
        saved["optimizer"].step()
        oomwise.save_checkpoint("last.pt", **saved)
        torch.cuda.reset_peak_memory_stats()
        oomwise.load_checkpoint("last.pt", **resumed)
        extra_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        rate, states = resumed["optimizer"].param_groups[0]["lr"], resumed["optimizer"].state.values()
        tensors = [rate, *resumed["average"].weights, *(one for state in states for one in state.values())]
        batches = sorted(map(sorted, oomwise.BudgetSampler(torch.tensor([3, 3, 6]).cuda(), max_tokens=6)))
        print(json.dumps([[one.device.type for one in tensors], rate.item(), extra_bytes < 2**20, batches]))
    """

    assert printed(project, source)[0] == [["cuda"] * 33, 0.5, True, [[0, 1], [2]]]


@pytest.mark.gpu
@pytest.mark.needs(transformers="5.0")
def test_protect_resumes_a_trainer_as_it_would_resume_and_sets_no_allocator_option(project):
    source = """
        from unittest import mock

        class OwnLoading(torch.optim.AdamW):
            def load_state_dict(self, state):
                given.extend(one["exp_avg"].device.type for one in state["state"].values())
                super().load_state_dict(state)

        def trainer(kind):
            model = llama(100).cuda()
            arguments = TrainingArguments(max_steps=2, save_steps=1, **QUIET)
            return Trainer(model, arguments, None, rows(16), optimizers=(kind(model.parameters()), None))

        trainer(torch.optim.AdamW).train()
        (resumed := trainer(torch.optim.AdamW)).train("out/checkpoint-1")
        given, on_two_ranks = [], [trainer(torch.optim.AdamW), trainer(OwnLoading)]
        for one in on_two_ranks:  # where Trainer loads straight to the card, to spare the host
            one.create_optimizer_and_scheduler(2)
            with mock.patch.object(TrainingArguments, "world_size", 2):
                one._load_optimizer_and_scheduler("out/checkpoint-1")
        given += [tensor.device.type for state in on_two_ranks[0].optimizer.state.values() for tensor in state.values()]
        kinds = {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}
        print(json.dumps([resumed.state.global_step, sorted(set(given)), sorted(kinds)]))
    """

    found, said = printed(
        project, LLAMA + textwrap.dedent(source), "-m", "oomwise", "run", "--protect", env={"CUDA_VISIBLE_DEVICES": "0"}
    )

    assert found == [2, ["cuda"], [False]]
    assert (said.count("streamed the weights"), said.count("streamed the optimizer's state")) == (1, 2)
    assert "warning: stopped" not in said
