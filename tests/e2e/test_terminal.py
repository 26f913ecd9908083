"""What needs a terminal, or a job that is still running."""

import concurrent.futures
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from generated_recordings import MIB, START, Node
from harness import OOMWISE, TIMEOUT_S, on_a_terminal, with_prelude
from log_samples import message

import oomwise

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:3[0-8]|9[0-7])[;m]")


@pytest.mark.variant
def test_follow_shows_a_running_job_and_ends_with_its_verdict(project):
    script = project.write(
        with_prelude("""
            import os, time
            kept = []
            for step in range(60):
                train_step()
                kept.append(torch.ones(2**19))
            while not os.path.exists("seen"):
                time.sleep(0.05)
            time.sleep(1.5)
            """)
    )
    (project.folder / "run").mkdir()
    job = project.start([*OOMWISE, "run", "--out", "run", "--host-limit=1GiB", script])
    follow = [*OOMWISE, "explain", "--follow", "run"]
    try:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            screen = pool.submit(on_a_terminal, project, follow)
            piped, interrupted = project.start([*follow, "--json"]), project.start(follow)
            for lines in (piped.stderr, interrupted.stdout):
                assert any(line.startswith("forecast: +2 MiB a step, held by `kept`") for line in lines)
            interrupted.send_signal(signal.SIGTERM)
            assert interrupted.wait(TIMEOUT_S) != 0 and job.poll() is None
            (project.folder / "seen").touch()
    finally:
        (project.folder / "seen").touch()

    text = re.sub(r"\x1b\[[\d;?]*\w", "", screen.result())
    assert re.search(r"Host +\[█+·+\] +\d+ MiB of 1 GiB +[▁-█]+ +\+2(\.1)? MiB a step", text), text[-3000:]
    assert "reaches the 1 GiB limit near step" in text and "finding  leak (host)" in text
    assert "train.py finished after 60 steps" in text.rpartition("oomwise:")[2]
    assert json.loads(piped.communicate(timeout=TIMEOUT_S)[0])["findings"][0]["holder"] == "kept"
    assert job.wait(TIMEOUT_S) == 0


def test_follow_waits_for_another_node_only_while_it_writes(project):
    live, silent = Node(project.folder / "live", at=time.time() - START - 25), Node(project.folder / "gone", at=-1e9)
    for node in (live, silent):
        node.rank(0, leak=64 * MIB)

    following = project.start([*OOMWISE, "explain", "--follow", "live"])
    assert following.stdout.readline().startswith("GPU 0 (cuda), rank 0: 2.4 GiB of 16 GiB +64 MiB a step; Host: 4 GiB")
    live.end()

    assert "finished after 20 steps" in following.communicate(timeout=TIMEOUT_S)[0]
    assert "no record of how" in project.oomwise("explain", "--follow", "gone").stdout
    assert "--follow needs a recording" in project.oomwise("explain", "--follow", project.write("text", "log")).stderr


def test_slow_work_shows_progress_on_a_terminal_only(project):
    project.write(message(), "log")
    slowly = [
        "sh",
        "-c",
        '(head -c 70000 /dev/zero | tr "\\0" "\\n"; sleep 2; cat log) | "$@" explain -',
        "sh",
        *OOMWISE,
    ]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        piped = pool.submit(project.call, slowly)
        screen = on_a_terminal(project, slowly)

    assert "oomwise: reading standard input" in screen and "out of memory" in screen
    assert piped.result().stderr == "" and "reading" not in piped.result().stdout


def test_no_color_takes_the_colours_out(project):
    command = [*OOMWISE, "explain", project.write(message(), "log")]

    assert COLOUR.search(on_a_terminal(project, command))
    assert not COLOUR.search(on_a_terminal(project, command, {"NO_COLOR": "1"}))


def test_bash_completes_commands_options_and_paths(project):
    script = """
    eval "$(_OOMWISE_COMPLETE=bash_source oomwise)"
    compopt() { echo "$2"; }
    complete_line() {
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
        _oomwise_completion oomwise; echo "${COMPREPLY[@]}"
    }
    complete_line oomwise co; complete_line oomwise explain --f; complete_line oomwise run --sim
    complete_line oomwise run --trace tr; complete_line oomwise compare be
    """

    done = project.call(["bash", "-c", script], {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})

    assert done.stdout.split() == ["compare", "--follow", "--simulate-gpu", "default", "default"], done.stderr


@pytest.mark.parametrize("command", [OOMWISE, [Path(sys.executable).with_name("oomwise")]])
def test_both_ways_of_calling_it_give_the_version(project, command):
    assert project.call([*command, "--version"]).stdout == f"oomwise, version {oomwise.__version__}\n"
