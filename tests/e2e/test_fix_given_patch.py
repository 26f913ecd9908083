"""`oomwise fix --patch` on real training: a good patch is verified, and none that changes a result is."""

import difflib
import json
import random

import pytest

from oomwise import OomwiseError
from oomwise.fix.given_patch import read_patch

GPU = "--simulate-gpu=1GiB"
# It is unseeded, and prints its time and its memory.
TRAINING = """import csv, datetime, logging, sys, time, numpy as np, torch
from scores import keep
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(filename)s:%(lineno)d %(message)s")
rng, began, kept = np.random.default_rng(), time.time(), []
net, side = torch.nn.Linear(32, 4).cuda(), torch.nn.Linear(4, 4096).cuda()
sgd = torch.optim.SGD(net.parameters(), 0.1)
table = csv.writer(open(f"metrics-{datetime.datetime.now():%H%M%S}.csv", "w"))
for step in range(25):
    out = net(torch.from_numpy(rng.random((256, 32), np.float32)).cuda())
    sgd.zero_grad()
    out.square().mean().backward()
    sgd.step()
    keep(kept, side(out).softmax(-1).amax())
    table.writerow([step, time.time() - began, out.mean().item() * 2])
    if "--penalty" in sys.argv:
        print(step * 3)
logging.info("took %.1f s, norm %.6f", time.time() - began, net.weight.norm() * 4)
print(f"speed {out.std().item() * 5:.5f}, memory {torch.cuda.max_memory_allocated()}")
torch.save({"scores": torch.stack(kept) * 6, "time": time.time()}, "scores.pt")
np.save("last.npy", out.detach().cpu().numpy()[:7])
"""
SCORES = "def keep(kept, score):\n    kept.append(score)\n"
DETACHED = SCORES.replace("append(score)", "append(score.detach())")
# Each changes a loss, a printed figure, a file, or a line that does not run.
MUTATIONS = ["0.1)", "* 2])", "* 4)", "* 5:", "* 6,", "[:7]", "range(25)", "* 3)"]


def diff_of(name, old, new):
    return "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{name}", f"b/{name}"))


GOOD = diff_of("scores.py", SCORES, DETACHED)


def prove(project, diff, *flags, scores=SCORES, expect=1):
    project.write(TRAINING), project.write(scores, "scores.py")
    done = project.oomwise("fix", "--json", "--patch", "-", *flags, "train.py", input=diff)
    assert done.returncode == expect, done.stderr + done.stdout
    [fix] = json.loads(done.stdout)["fixes"]
    return fix


@pytest.mark.variant
@pytest.mark.parametrize("is_in_tree", [False, True])
def test_a_good_patch_is_verified_and_written_once(project, is_in_tree):
    fix = prove(project, GOOD, GPU, "--apply", scores=DETACHED if is_in_tree else SCORES, expect=0)

    assert (fix["status"], fix["cause"], fix["diff"]) == ("verified", "retained-graph", GOOD)
    assert "3 written files are the same" in fix["summary"] and fix["peak_before"] > 5 * fix["peak_after"]
    assert (project.folder / "scores.py").read_text() == DETACHED


@pytest.mark.variant
@pytest.mark.parametrize("seed", range(len(MUTATIONS)))
def test_no_mutation_is_verified(project, seed):
    old = MUTATIONS[seed]
    digit = [one for one in old if one.isdigit()][-1]
    new = old.replace(digit, random.Random(seed).choice("123456789".replace(digit, "")))

    fix = prove(project, GOOD + diff_of("train.py", TRAINING, TRAINING.replace(old, new)), GPU, "--apply")

    assert fix["status"] == ("unverified" if old == "* 3)" else "changes-results"), fix
    assert (project.folder / "scores.py").read_text() == SCORES


@pytest.mark.variant
@pytest.mark.parametrize(
    ("cap", "summary"), [(GPU, "The problem remains."), ("--simulate-gpu=60MiB", "What is left is")]
)
def test_a_patch_that_frees_nothing_fails(project, cap, summary):
    fix = prove(project, diff_of("scores.py", SCORES, f"import gc\n{SCORES}    gc.collect(0)\n"), cap)

    assert fix["status"] == "failed" and summary in fix["summary"]


@pytest.mark.parametrize(
    ("diff", "message"),
    [
        ("", "no unified diff"),
        ("Just call detach().\n", "no unified diff"),
        (diff_of("scores.py", "x = 1\n", "x = 2\n"), "does not apply to scores.py"),
        (diff_of("../outside.py", "x = 1\n", "x = 2\n"), "outside this project"),
        (diff_of("link.py", "x = 1\n", "x = 2\n"), "outside this project"),
        (diff_of("scores.py", SCORES, "").replace("b/scores.py", "/dev/null"), "removes scores.py"),
    ],
)
def test_a_diff_that_cannot_be_used_gets_one_line(tmp_path, monkeypatch, diff, message):
    (folder := tmp_path / "project").mkdir()
    (tmp_path / "outside.py").write_text("x = 1\n"), (folder / "scores.py").write_text(SCORES)
    (folder / "link.py").symlink_to("../outside.py")
    monkeypatch.chdir(folder)

    with pytest.raises(OomwiseError, match=message):
        read_patch(diff.encode())


def test_the_paths_of_git_diff_start_at_the_top_of_the_repository(tmp_path, monkeypatch):
    for name in (".git", "src"):
        (tmp_path / name).mkdir()
    (tmp_path / "src" / "scores.py").write_text(SCORES)
    monkeypatch.chdir(tmp_path / "src")
    new_file = diff_of("src/new/a.yaml", "", "rows: 2\n").replace("a/src/new/a.yaml", "/dev/null", 1)

    edit, is_in_tree = read_patch((diff_of("src/scores.py", SCORES, DETACHED) + new_file).encode())

    assert {path.name: data.decode() for path, data in edit.after.items()} == {
        "scores.py": DETACHED,
        "a.yaml": "rows: 2\n",
    }
    assert not is_in_tree and not edit.keeps_values
