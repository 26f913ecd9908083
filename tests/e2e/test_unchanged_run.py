"""The watched job behaves as it does alone."""

import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest
from harness import OOMWISE, can_unshare, with_prelude

TIME_AND_PID = re.compile(r"^W\d+ [\d:.]+ \d+", re.MULTILINE)  # as torch's log lines start
RUN = [*OOMWISE, "run", "--out", "recording"]


def assert_same_as_alone(project, source, *arguments, **options):
    """Returns the output. The verdict follows the job's own standard error."""
    project.write(source)
    alone = project.call([sys.executable, "train.py", *arguments], **options)
    watched = project.call([*RUN, "train.py", *arguments], **options)
    before_verdict = watched.stderr.rpartition("oomwise: ")[0].splitlines(keepends=True)
    jobs_stderr = "".join(line for line in before_verdict if not line.startswith("oomwise: "))
    assert "stopped" not in watched.stderr
    assert (watched.returncode, watched.stdout) == (alone.returncode, alone.stdout)
    assert TIME_AND_PID.sub("", jobs_stderr) == TIME_AND_PID.sub("", alone.stderr)
    return alone


def test_losses_are_bit_identical_even_while_holders_are_searched(project):
    alone = assert_same_as_alone(
        project,
        """
        import copy, pickle, random
        import torch
        from torch import nn
        torch.manual_seed(0); random.seed(0)
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
        model = nn.TransformerEncoder(layer, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        loader = torch.utils.data.DataLoader(torch.randn(80, 12, 32), 4, shuffle=True, num_workers=2)
        kept = []
        for batch in loader:
            loss = model(batch).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            kept.append((loss, torch.ones(2**20)))
            print(loss.item().hex(), random.random())
        for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            with torch.no_grad():
                print(twin.eval()(batch).sum().item().hex())
        print(b"oomwise" in pickle.dumps((model, optimizer, torch.load, torch.save)))
        """,
    )
    assert alone.returncode == 0 and len(alone.stdout.splitlines()) == 24


def test_a_search_keeps_nothing_alive_and_runs_no_code_of_the_jobs(project):
    alone = assert_same_as_alone(
        project,
        with_prelude("""
        import gc, weakref
        gc.disable()
        calls = []
        class Touchy(dict):
            def __getattribute__(self, name): calls.append(name); raise AttributeError(name)
            def __repr__(self): calls.append("repr")
            def __len__(self): calls.append("len")
            def __iter__(self): calls.append("iter")
            def __sizeof__(self): calls.append("sizeof")
        class Traced(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                calls.append(func.__name__)
            @property
            def grad_fn(self): calls.append("grad_fn")
        touchy, traced, kept = Touchy(a=[1]), torch.ones(9).as_subclass(Traced), []
        def with_settings(rate=0.1):
            settings = locals()
            later = 1
            train_step(); kept.append(torch.ones(2**22)); train_step()
            return sorted(settings)
        def main():
            for step in range(6):
                scratch = torch.ones(2**22)
                kept.append(torch.ones(2**22))
                train_step()
                alive = weakref.ref(scratch)
                del scratch
                print(alive() is None)
            last = torch.ones(4)
            kept.append(torch.ones(2**24)); train_step()
            return weakref.ref(last)
        print(with_settings(), main()() is None, calls)
        """),
    )
    assert alone.stdout == "True\n" * 6 + "['rate'] True []\n"


@pytest.mark.variant
@pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 keeps a wrapper's frame in a traceback")
def test_a_traceback_through_the_model_is_the_same(project):
    alone = assert_same_as_alone(project, with_prelude("train_step()\nnet(torch.ones(3))"))
    assert alone.returncode == 1 and "cannot be multiplied" in alone.stderr


@pytest.mark.variant
def test_wrapped_functions_are_scripted_and_pickled_as_before(project):
    alone = assert_same_as_alone(
        project,
        with_prelude("""
        import cloudpickle, pickle
        def saves(x):
            torch.autograd.backward(x.sum())
            torch.save(x, "x.pt")
        print(torch.jit.script(saves).code)
        wrapped = [net.__call__, sgd.load_state_dict, torch.utils.data.DataLoader.__iter__, torch.autograd.backward]
        for function in (*wrapped, torch.optim.Optimizer.__init__, torch.load, torch.save):
            for module in (pickle, cloudpickle):
                saved = module.dumps(function)
                print(pickle.loads(saved).__name__, b"oomwise" in saved)
        """),
    )
    assert alone.returncode == 0, alone.stderr


@pytest.mark.variant
def test_torch_compile_makes_the_same_graphs(project):
    alone = assert_same_as_alone(
        project,
        with_prelude("""
        graphs = []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph.forward
        class Broken(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = nn.Linear(32, 4)
            def forward(self, x):
                torch._dynamo.graph_break()
                return self.inner(x.sin())
        class Whole(Broken):
            def forward(self, x):
                return self.inner(x).tanh()
        in_place, kept = Whole(), []
        in_place.compile(backend=backend, fullgraph=True)
        for model in (
            torch.compile(net, backend=backend, fullgraph=True),
            torch.compile(lambda x: net(x).cos(), backend=backend, fullgraph=True),
            torch.compile(nn.Sequential(Broken(), nn.ReLU()), backend=backend),
            in_place,
        ):
            for step in range(3):
                loss = model(torch.randn(8, 32)).sum()
                loss.backward()
                sgd.step()
                kept.append(torch.ones(2**20))
            print(loss.item().hex(), graphs)
        shared, outer = torch.compile(lambda x: hooked(x).sum(), backend=backend, fullgraph=True), Whole()
        hooked = nn.Linear(32, 4)
        hooked.register_forward_hook(lambda *values: values[-1] * 2)
        outer.forward = shared
        print([call(torch.ones(2, 32)).item() for call in (shared, outer, shared)], graphs)
        whole_step = torch.compile(train_step, backend=backend)
        print([whole_step().item().hex() for _ in range(3)], graphs)
        example = (torch.ones(2, 32),)
        exported = torch.export.export(net, example).module()
        for traced in (torch.jit.trace(net, example), torch.fx.symbolic_trace(net), exported):
            print(traced(*example).sum().item().hex())
        """),
    )
    assert alone.returncode == 0, alone.stderr


@pytest.mark.variant
def test_searches_disturb_neither_other_threads_nor_warnings(project):
    alone = assert_same_as_alone(
        project,
        with_prelude("""
        import copyreg, threading, time, warnings
        done = threading.Event()
        def slowly():
            while not done.wait(0.01):
                yield []
        thread = threading.Thread(target=lambda: print(len(tuple(slowly())) > 0))
        thread.start()
        for step in range(40):
            warnings.warn("once")
            copyreg._extension_cache[step] = torch.ones(2**19)
            train_step()
        done.set()
        thread.join()
        """),
    )
    assert (alone.stdout, alone.stderr.count("UserWarning")) == ("True\n", 1)


def test_arguments_streams_paths_and_the_exit_code(project):
    alone = assert_same_as_alone(
        project,
        """
        import os, sys
        print(sys.argv, __name__, sys.path, "torch" in sys.modules, "sitecustomize" in sys.modules)
        print(input("name? "), sys.stdin.read(), sorted(os.listdir("/dev/fd")))
        sys.stderr.write("50%\\r100%\\n")
        sys.exit(7)
        """,
        *("--out", "x", "--", "-m", "two words", "", "--help"),
        input="ada\nrest",
    )
    assert alone.returncode == 7


def test_an_existing_sitecustomize_still_runs(project):
    project.write("MARK = 'mine'\nprint('customized')", "site/sitecustomize.py")
    project.write("import sitecustomize\nprint(sitecustomize.MARK)")

    done = project.call([*RUN, "train.py"], env={"PYTHONPATH": "site"})

    assert done.stdout == "customized\ncustomized\nmine\n"  # the supervisor's own, then the job's


COUNTS_SIGNALS = """
import os, signal, sys, time
seen = []
for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
    signal.signal(getattr(signal, name), lambda number, _: seen.append(signal.Signals(number).name))
print("ready", sys.stdout.isatty(), flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.6)
print("got", *seen, "end")
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
@pytest.mark.variant(after=3)
def test_a_signal_reaches_the_job_once(project, name, send):
    with project.start([*RUN, project.write(COUNTS_SIGNALS)], start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, getattr(signal, name))
        assert process.communicate(timeout=30)[0] == f"got {name} end\n"
    assert process.returncode == 0


def test_ctrl_c_and_input_on_a_terminal(project):
    project.write("print('hello', input())\n" + COUNTS_SIGNALS)
    leader, follower = pty.openpty()
    take_terminal = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), follower)
    screen = b""

    def read_until(text):
        nonlocal screen
        while text not in screen:
            assert select.select([leader], [], [], 30)[0], screen
            screen += os.read(leader, 4096)

    with project.start([sys.executable, "-c", take_terminal, *RUN, "train.py"], start_new_session=True, **streams):
        os.write(leader, b"ada\n")
        read_until(b"ready True")
        os.write(leader, b"\x03")
        read_until(b"finished")
    assert b"hello ada" in screen and b"got SIGINT end" in screen


def test_an_unhandled_sigterm_gives_143(project):
    with project.start([*RUN, project.write("import time\nprint(flush=True)\ntime.sleep(60)")]) as process:
        process.stdout.readline()
        process.terminate()
        assert "was ended by SIGTERM" in process.communicate(timeout=30)[1]
    assert process.returncode == 143


def test_nohup_protects_the_job(project):
    project.write("import time\nprint(flush=True)\ntime.sleep(1)\nprint('survived')")
    with project.start(["nohup", *RUN, "train.py"], start_new_session=True, stdin=subprocess.DEVNULL) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGHUP)
        os.kill(process.pid, signal.SIGHUP)
        assert process.communicate(timeout=30)[0] == "survived\n"
    assert process.returncode == 0


@pytest.mark.variant
def test_what_a_signal_handler_raises_is_not_swallowed(project):
    result = project.run(
        with_prelude("""
        import signal
        class Preempted(RuntimeError): pass
        def on_alarm(*_): raise Preempted
        signal.signal(signal.SIGALRM, on_alarm)
        train_step()
        kept, table = [], [{"row": [index]} for index in range(1000)]
        for attempt in range(200):
            kept.append(torch.ones(2**18))
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt / 1e5)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    train_step()
                print("lost")
            except Preempted:
                pass
        """)
    )
    assert "lost" not in result.stdout


@pytest.mark.skipif(not can_unshare(), reason="needs a pid namespace")
def test_as_pid_1_it_reaps_orphans_and_passes_on_sigterm(project):
    project.write("""
        import os, signal, subprocess, time
        orphan = int(subprocess.check_output(["sh", "-c", "sleep 0.1 >/dev/null & echo $!"]))
        time.sleep(1)
        print(os.getppid(), os.path.exists(f"/proc/{orphan}"), flush=True)
        os.kill(1, signal.SIGTERM)
        time.sleep(30)
    """)

    done = project.call(["unshare", "--pid", "--fork", "--mount-proc", *RUN, "train.py"])

    assert (done.returncode, done.stdout) == (143, "1 False\n")


def test_a_fault_in_the_probe_gives_one_warning_and_the_job_goes_on(project):
    project.write(
        with_prelude("""
        import oomwise.probe.series
        oomwise.probe.series.Series.add = None
        for step in range(3):
            train_step()
        print("done")
        """)
    )

    done = project.call([*RUN, "train.py"])

    assert (done.returncode, done.stdout) == (0, "done\n")
    assert done.stderr.count("warning: stopped recording this process") == 1


@pytest.mark.variant(after=1)
@pytest.mark.parametrize("first", ["protect", "BudgetSampler", "Guard", "simulated_gpu('1GiB').__enter__()"])
def test_the_probe_starts_when_it_is_oomwise_that_imports_torch(project, first):
    result = project.run(f"import oomwise\noomwise.{first}\n" + with_prelude("train_step()"))

    assert "finished after 1 step" in result.report["outcome"], result.stderr
