"""What watching costs, beside memray, torch.profiler and MemTracker.

A watched run and a plain one take short turns, and whichever waits is stopped along with its supervisor. So both
meet the same moods of the machine, and the supervisor's work counts against the watched run alone.
"""

import argparse
import compileall
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import oomwise

WORKLOAD = str(Path(__file__).with_name("workload.py"))
LAUNCHERS = {
    "oomwise": ["-m", "oomwise", "run"],
    "memray": ["-m", "memray", "run", "--quiet", "--output", "memray.bin"],
}
PEERS = ("memray", "torch.profiler", "MemTracker")
STEPS_PER_TURN = {"100ms": 2, "2ms": 25}
TURNS = {"100ms": 24, "2ms": 80}
# Whether glibc trims its heap after each step is luck, and moves two identical plain runs 10% apart.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# The peers are far slower on small steps, and the profiler keeps every event in RAM.
PEER_TURNS = 4
WARM_UP_STEPS = 3


def command(tool, size, device="cpu"):
    return [sys.executable, *LAUNCHERS.get(tool, []), WORKLOAD, size, tool, device]


class Run:
    def __init__(self, tool, size, device, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        options = {"cwd": folder, "env": os.environ | STEADY_HEAP, "text": True, "start_new_session": True}
        self.process = subprocess.Popen(command(tool, size, device), **options, **pipes)
        self.seconds = self.peak_bytes = 0

    def take_turn(self, steps):
        os.killpg(self.process.pid, signal.SIGCONT)
        print(steps, file=self.process.stdin, flush=True)
        seconds, self.peak_bytes = map(float, self.process.stdout.readline().split())
        self.seconds += seconds
        os.killpg(self.process.pid, signal.SIGSTOP)

    def end(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()


def run_pair(tool, size, device, turns):
    """The plain step in milliseconds, the ratio of total times, and the MiB added to the job's peak."""
    with tempfile.TemporaryDirectory() as folder:
        plain, watched = Run("plain", size, device, folder), Run(tool, size, device, folder)
        try:
            for run in (plain, watched):
                run.take_turn(WARM_UP_STEPS)
                run.seconds = 0
            for turn in range(turns):
                for run in (plain, watched) if turn % 2 else (watched, plain):
                    run.take_turn(STEPS_PER_TURN[size])
        finally:
            plain.end()
            watched.end()
    step_ms = 1000 * plain.seconds / (turns * STEPS_PER_TURN[size])
    return step_ms, watched.seconds / plain.seconds, (watched.peak_bytes - plain.peak_bytes) / 2**20


def summary(values, form):
    low, _, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{statistics.median(values):{form}} ({low:{form}} to {high:{form}})"


def compare_steps(tool, size, device, turns, pairs):
    step_ms, ratios, extra_mib = zip(*(run_pair(tool, size, device, turns) for _ in range(pairs)), strict=True)
    cells = f"{statistics.median(step_ms):.1f} ms", tool, summary(ratios, ".3f"), summary(extra_mib, ".0f")
    print(f"| {' | '.join(cells)} |", flush=True)


def one_step_s(tool):
    """Seconds until the first step is over, and from then until the command ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        with subprocess.Popen(command(tool, "2ms"), cwd=folder, bufsize=0, **pipes) as process:
            process.stdin.write(b"1\n")
            process.stdout.readline()
            stepped = time.perf_counter()
        return stepped - began, time.perf_counter() - stepped


def compare_start_up(pairs):
    runs = [(one_step_s("oomwise"), one_step_s("plain")) for _ in range(pairs)]
    for part, name in enumerate(("until the first step is over", "at the end, with the verdict")):
        print(f"Seconds added {name}: {summary([watched[part] - plain[part] for watched, plain in runs], '.2f')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--sizes", nargs="*", choices=STEPS_PER_TURN, default=list(STEPS_PER_TURN))
    options = parser.parse_args()
    compileall.compile_dir(Path(oomwise.__file__).parent, quiet=1)  # as pip does when it installs
    print("Medians, with quartiles.\n")
    print("| Plain step | Tool | Time, × plain | Added to the job's peak, MiB |\n|---|---|---|---|")
    for size in options.sizes:
        compare_steps("oomwise", size, options.device, TURNS[size], options.pairs)
        compare_steps("plain", size, options.device, TURNS[size], pairs=2)  # against itself, to show the noise
        for peer in () if options.no_peers else PEERS:
            compare_steps(peer, size, options.device, PEER_TURNS, pairs=2)
    if options.device == "cpu":
        compare_start_up(2 * options.pairs)


if __name__ == "__main__":
    main()
