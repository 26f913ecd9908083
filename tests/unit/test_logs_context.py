"""What the rest of a log adds: the line, the phase, the rank, the step and the hints."""

import shlex
import sys

import pytest
from log_samples import (
    BACKWARD,
    MAIN,
    SITE,
    bar,
    causes,
    explain,
    message,
    prefixed,
    process,
    steps,
    torchrun_summary,
    traceback,
)

import oomwise

CALL = f"{SITE}/torch/nn/modules/module.py:17 _call_impl return forward_call(*args)"
HEAD = "/work/run/net.py:33 forward return self.head(x)"
REPLICA = (
    traceback(MAIN, "/work/run/fit.py:60 main out = net(x)", f"{SITE}/torch/_utils.py:7 reraise raise exception")
    + "torch.OutOfMemoryError: Caught OutOfMemoryError in replica 1 on device 1.\n"
)
SPAWN = (
    traceback(MAIN, f"{SITE}/torch/multiprocessing/spawn.py:9 join raise ProcessRaisedException(msg)")
    + "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 2 terminated with the following error:\n"
)
RICH = f"""╭──────────── Traceback (most recent call last) ────────────╮
│ /work/run/fit.py:71 in main                               │
│   70 │   loss = net(x)                                    │
│ ❱ 71 │   loss.backward()                                  │
│ {SITE}/torch/_tensor.py:581 in backward │
╰───────────────────────────────────────────────────────────╯
"""
IPYTHON = f"""OutOfMemoryError                          Traceback (most recent call last)
Cell In[7], line 3
----> 3 optimizer.step()
File {SITE}/torch/optim/adam.py:88, in Adam.step(self, closure)
"""
COLAB = f"""RuntimeError                              Traceback (most recent call last)
<ipython-input-4-9f2c> in <module>
----> 5 net(x)
{SITE}/torch/nn/modules/linear.py in forward(self, input)
"""
EVALUATION = traceback(MAIN, f"{SITE}/transformers/trainer.py:4 evaluation_loop x", CALL)


@pytest.mark.parametrize(
    ("above", "location", "phase", "rank"),
    [
        (BACKWARD, "/work/run/fit.py:71", "backward pass", None),
        (REPLICA + traceback(CALL, HEAD, CALL, title="Original Traceback"), "/work/run/net.py:33", "forward", None),
        (REPLICA + traceback(CALL, title="Original Traceback"), "/work/run/fit.py:60", "forward", None),
        (SPAWN + traceback(CALL, HEAD), "/work/run/net.py:33", "forward pass", 2),
        (EVALUATION, "/work/run/fit.py:90", "evaluation", None),
        (traceback(r"D:\new\train.py:8 <module> opt.step()"), r"D:\new\train.py:8", "optimizer step", None),
        (RICH, "/work/run/fit.py:71", "backward pass", None),
        (IPYTHON, "In[7]:3", "optimizer step", None),
        (COLAB, "<ipython-input-4-9f2c>:5", "forward pass", None),
        (BACKWARD + "KeyError: 'x'\n", None, "failed:", None),
    ],
    ids=range(10),
)
def test_the_traceback_gives_the_line_and_the_phase(above, location, phase, rank):
    finding = explain(above + message()).findings[0]

    assert (finding.location, finding.rank) == (location, rank)
    assert phase in finding.summary


def test_one_error_on_512_interleaved_ranks_is_one_finding():
    ranks = [*range(137, 512), *range(137)]
    logs = [prefixed(f"[rank{rank}]: ", BACKWARD + message(gpu=rank % 8)).splitlines(keepends=True) for rank in ranks]

    (finding,) = explain("".join(line for lines in zip(*logs, strict=True) for line in lines)).findings

    assert (finding.rank, finding.location) == (137, "/work/run/fit.py:71")
    assert "512 ranks report this error; rank 137 was first." in finding.evidence


def test_the_launcher_knows_best_which_rank_was_first():
    log = prefixed("[rank1]: ", message()) + prefixed("[rank5]: ", message(request=3)) + torchrun_summary(5, 1)

    report = explain(log)

    assert (report.findings[0].rank, report.figures["requested"]) == (5, 3 * 2**30)


@pytest.mark.parametrize(
    ("above", "step"),
    [
        (steps(1, 40), 40),
        ("global_step=300,000 loss=1.2\n", 300000),
        (" iteration     1200/  500000 | consumed samples: 9\n", 1200),
        ("{'loss': 1.2, 'step': 77, 'epoch': 0.5}\n", 77),
        (bar(500, 9000) + "\n" + bar(3, 40), 500),
        (bar(7, 9, "Loading checkpoint shards: "), None),
        (bar(4000, 9000) + bar(9000, 9000), None),
        (bar(12, 90, "Epoch 5: "), None),
        ("max_steps=5000\nsave every 10 steps\ntime per step 400\nTotal optimization steps = 900\n", None),
    ],
    ids=range(9),
)
def test_the_step_is_the_last_that_the_log_shows(above, step):
    assert explain(above + BACKWARD + message()).findings[0].step == step


FINISHED = "[I 2031-01-01 10:00:00,000] Trial {} finished with value: 0.5 and parameters: {{}}. Best is trial 0.\n"
FAILED = "[W 2031-01-01 10:01:00,000] Trial {} failed with parameters: {{}} because of the following error: x\n"
RESUME = "Loading from checkpoint out/last.pt\n"
LOSS = traceback(MAIN, f"{SITE}/torch/nn/functional.py:3 cross_entropy return torch._C._nn.cross_entropy_loss(x)")
ATTENTION = traceback(MAIN, "/work/run/net.py:9 forward y = self.self_attn(x)", "/work/run/net.py:5 forward q @ k")
VOCABULARY = '  "vocab_size": 50257,\n'


def logits(tokens):
    return message(request=-(-tokens * 50257 * 4 // 2**21) / 512)


@pytest.mark.parametrize(
    ("log", "hints"),
    [
        (FINISHED.format(0) + FINISHED.format(1) + FAILED.format(2) + BACKWARD + message(), ["trial-leak"]),
        (FINISHED.format(0) + BACKWARD + message(), ["trial-leak"]),
        ("Fold 1\n" + steps(1, 900) + "Fold 2\n" + steps(1, 3) + message(), ["trial-leak"]),
        (FAILED.format(0) + BACKWARD + message(), []),
        (BACKWARD + message() + FAILED.format(0), []),
        ("Starting trial 1\n" + message(), []),
        (RESUME + BACKWARD + message(), ["resume-peak"]),
        (steps(1, 900) + RESUME + steps(901, 903) + message(), ["resume-peak"]),
        ("Resuming from out/checkpoint-9000\n" + bar(0, 20000) + bar(9001, 20000) + message(), ["resume-peak"]),
        (RESUME + steps(1000, 300000, 1000) + message(), ["long-batch"]),
        ("Resuming from out/checkpoint-500\n" + steps(9000, 9000) + message(), ["long-batch"]),
        (f"2031-01-01 10:00:00 {RESUME}2031-01-03 10:00:00 {message()}", []),
        (RESUME + "{'loss': 1.2, 'epoch': 0.5}\n" * 100 + message(), []),
        ("resume_from_checkpoint=None\nNo checkpoint found to resume from\n" + message(), []),
        (bar(2, 2, "Loading checkpoint shards: ") + message(), []),
        (steps(1000, 300000, 1000) + "Killed\n", ["leak"]),
        (steps(1, 900) + "DataLoader worker (pid 5) is killed by signal: Killed.", ["worker-copy-on-write"]),
        (VOCABULARY + logits(8 * 1024), ["large-logits"]),
        (VOCABULARY + BACKWARD + logits(8 * 1023), ["large-logits"]),
        (VOCABULARY + LOSS + logits(7013), ["large-logits"]),
        (VOCABULARY + "batch_size=7 max_seq_length=1000\n" + logits(7000), ["large-logits"]),
        (VOCABULARY + logits(7013), []),
        (VOCABULARY + ATTENTION + logits(8 * 1024), []),
        (LOSS + logits(8 * 1024), []),
        (IPYTHON + message(), ["optimizer-step"]),
        (traceback(MAIN, f"{SITE}/transformers/utils.py:9 nested_concat x") + message(), ["eval-accumulation"]),
        ("[rank3]: " + message(live=6, clauses=process(8, 5) + process(8, 6) + process(7)), ["ranks-on-one-gpu"]),
        (RESUME + FINISHED.format(0) + message(request=13000), []),
        (FINISHED.format(0) + f"DefaultCPUAllocator: can't allocate memory: you tried to allocate {2**50} bytes", []),
    ],
    ids=range(29),
)
def test_hints_follow_the_supported_finding(log, hints):
    first, *rest = explain(log).findings

    assert first.confidence != "possible"
    assert [finding.cause for finding in rest] == hints
    assert all(finding.confidence == "possible" and "oomwise run" in finding.fix for finding in rest)


def test_a_long_run_shows_that_the_model_fits_unless_it_just_resumed():
    long_run, resumed = (explain(above + steps(300000, 300000) + message()) for above in ("", RESUME))

    assert "The job reached step 300,000, so the model itself fits." in long_run.findings[0].evidence
    assert "fits" not in " ".join(resumed.findings[0].evidence)


def test_the_command_quotes_the_script_and_keeps_its_launcher():
    script = "/my runs/$(fit);.py"
    alone = f'Traceback (most recent call last):\n  File "{script}", line 3, in <module>\n'

    commands = [
        explain(RESUME + log).findings[1].fix for log in (alone + message(), message() + torchrun_summary(0, 1))
    ]

    assert shlex.split(commands[0].splitlines()[-1]) == ["oomwise", "run", script]
    assert commands[1].endswith("oomwise run -- torchrun pretrain.py")


def test_the_fullest_copy_of_a_traceback_names_the_script():
    log = FAILED.format(1) + traceback(HEAD) + message() + traceback(MAIN, HEAD) + message()

    assert explain(log).findings[1].fix.endswith("oomwise run /work/run/fit.py")


CAUGHT = "WARNING skipping this batch: " + message().partition(": ")[2]


def test_an_error_that_the_job_got_over_is_a_note():
    report = explain(steps(1, 9) + CAUGHT + steps(11, 30))

    assert (report.out_of_memory, report.findings) == (False, [])
    assert "caught an out-of-memory error" in report.notes[0]


def test_the_last_failure_is_the_verdict():
    assert causes(CAUGHT + steps(1, 9) + "Killed\n") == ["host-killed"]
    assert causes(BACKWARD + message() + steps(1, 9) + BACKWARD + message(live=14, spare=8)) == ["fragmentation"]


@pytest.mark.parametrize(
    ("failure", "cause", "requested"),
    [
        ("bytearray(2**60)", "host-alloc-failed", None),
        ("import numpy; numpy.ones(2**57, 'u1')", "host-alloc-failed", 2**57),
        ("import torch; torch.empty(2**57, dtype=torch.uint8)", "host-alloc-failed", 2**57),
        ("import os; os.kill(os.getpid(), 9)", "host-killed", None),
    ],
)
def test_the_log_of_a_real_process(project, failure, cause, requested):
    project.write(f"for step in range(1, 8):\n    print('step', step, flush=True)\n{failure}\n")
    project.call(["bash", "-c", f"exec > train.log 2>&1; {shlex.quote(sys.executable)} train.py; exit"])

    report = oomwise.explain(project.folder / "train.log")

    (finding,) = report.findings
    assert (finding.cause, finding.step, (report.figures or {}).get("requested")) == (cause, 7, requested)
    assert cause == "host-killed" or finding.location.endswith("train.py:3")
