"""`fit` rehearses a script to its end, whatever its loops are, and says "fits" only of what it saw."""

import json
import re
import textwrap

import pytest
from harness import MIB

pytestmark = pytest.mark.needs(torch="2.7")

START = """\
import itertools, sys, torch, tqdm
from torch import nn
model = nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.SGD(model.parameters())
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(1, 1024).expand(80_000, -1)), 8)
def train(rows=torch.ones(8, 1024)):
    model(rows.cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
def evaluate():
    with torch.no_grad():
        model(torch.empty(256 * 1024, 1024, device="cuda"))
"""
# Each evaluates, at 2 GiB, only where its name says, and prints how far it came.
LOOPS = {
    "a range, every N": """
        for step in range(1, 1_000_001):
            train()
            if step % 100 == 0:
                print(step)
            if (step + 1) % 250_000 == 0:
                evaluate()
        print("end", step)
    """,
    "a while loop, before the step": """
        def main(step=0):
            while True:
                if step and not step % 40_000:
                    evaluate()
                train()
                step += 1
                if step >= 1_000_000:
                    return print("end", step)
        main()
    """,
    "epochs, in a callback": """
        class Callback:
            steps = 0
            def on_step(self):
                self.steps += 1
                if self.steps % 333_333 == 5:
                    evaluate() if self.steps > 9 else None
        callback = Callback()
        for epoch in range(100):
            for number, (rows,) in enumerate(tqdm.tqdm(loader)):
                train(rows)
                callback.on_step()
        print("end", callback.steps)
    """,
    "accumulation, from an epoch on": """
        steps = 0
        for epoch in range(10_000):
            for number, (rows,) in enumerate(loader):
                model(rows.cuda()).sum().backward()
                if (number + 1) % 100 == 0:
                    optimizer.step()
                    steps += 1
            if epoch == 7000:
                evaluate()
        print("end", steps)
    """,
    "an endless stream, after training": """
        for step, (rows,) in enumerate(itertools.cycle(loader), 1):
            train(rows)
            if step == 1_000_000:
                break
        evaluate()
        print("end", step)
    """,
}


def fit(project, source, *options, expect):
    project.write(START + textwrap.dedent(source))
    done = project.oomwise("fit", "--json", "--show-output", "--context=0", "--gpu=1GiB", *options, "train.py")
    assert done.returncode == expect, done.stderr[-3000:] + done.stdout
    report = json.loads(done.stdout)
    return report | report.get("devices", {}).get("0", {}) | {"output": done.stderr}


@pytest.mark.variant(after=1)
@pytest.mark.parametrize("name", LOOPS)
def test_what_comes_late_in_a_run_of_a_million_steps_is_reached(project, name):
    report = fit(project, LOOPS[name], "--time=12", expect=1)

    assert report["peak_phase"] == "evaluation" and report["is_whole"] and "end 1000000\n" in report["output"]


@pytest.mark.variant
def test_what_would_come_after_the_last_step_does_not_count_and_is_named(project):
    source = "for step in range(1, 100_000):\n    train()\n    if step % 100_000 == 0:\n        evaluate()"
    project.write(START + source)
    text = " ".join(project.oomwise("fit", "--gpu=1GiB", "train.py").stdout.split())

    assert text.startswith("oomwise: what was rehearsed fits.")
    assert f"did not reach the use of the model at {project.line_of('torch.empty')}." in text


LEAK = """
    import collections
    kept = collections.deque(maxlen={})
    for step in range({}):
        train()
        kept.append(torch.empty(13 * 2**20, dtype=torch.uint8, device="cuda"))
"""


@pytest.mark.variant
def test_growth_is_carried_to_the_step_at_which_memory_runs_out(project):
    report = fit(project, LEAK.format(None, 100_000), "--gpu=80GiB", "--time=4", expect=1)

    [finding] = report["findings"]
    # The allocator rounds 13 MiB up to 14.
    assert finding["cause"] == "leak" and 80 * 1024 // 14 - 10 <= finding["step"] <= 80 * 1024 // 14
    assert re.search(rf"keeps 13 MiB more, so memory runs out in step {finding['step']:,}\.", finding["summary"])


@pytest.mark.variant
@pytest.mark.parametrize(("most", "steps", "kept"), [(20, 100_000, 20), (None, 60, 60)])
def test_growth_that_ends_in_time_fits(project, most, steps, kept):
    report = fit(project, LEAK.format(most, steps), "--time=8", expect=0)

    assert kept * 13 * MIB < report["peak_allocated"] < (kept * 14 + 50) * MIB


@pytest.mark.variant
def test_what_an_evaluation_keeps_is_counted_in_full_and_once(project):
    source = """
        for epoch in range(50):
            train()
            with torch.no_grad():
                outputs = [model(rows.cuda()) for (rows,) in loader]
            del outputs
    """

    assert fit(project, source, "--time=6", expect=0)["peak_allocated"] == pytest.approx(80_000 * 4096, rel=0.1)


@pytest.mark.variant
def test_a_loop_that_cannot_be_ended_runs_out_of_time_and_says_how_to_allow_more(project):
    report = fit(project, "while not sys.flags.debug:\n    train()\nevaluate()", "--time=2", expect=0)

    assert not report["is_whole"] and "--time" in report["outcome"] and len(report["unreached"]) == 1


KEEP = 'kept.append(torch.empty(2**20, dtype=torch.uint8, device="cuda"))'
# For each, the MiB that it keeps in the end.
KEEPING = {
    "in short epochs": (f"for epoch in range(200):\n    for _ in range(50):\n        train(), {KEEP}", 10_000),
    "every N steps": (f"for step in range(100_000):\n    train()\n    if step % 1000 == 0:\n        {KEEP}", 100),
    "in each micro-batch": (
        f"for step in range(500):\n    for _ in range(8):\n        model(model.bias).sum().backward(), {KEEP}"
        "\n    train()",
        4000,
    ),
    "up to a limit": (f"for _ in range(100_000):\n    train(), {KEEP}\n    len(kept) > 9000 and kept.pop(0)", 9000),
    "in a bounded queue": (f"kept = deque(maxlen=9000)\nfor _ in range(100_000):\n    train(), {KEEP}", 9000),
    "and joins it": (f"for _ in range(9000):\n    train(), {KEEP}\ntorch.cat(kept)", 18_000),
    "until a placeholder stops it": (
        f"for step in range(9000):\n    train(), {KEEP}\n    if step > 20 and model.bias.sum() < 9:\n        break",
        9000,
    ),
}


@pytest.mark.variant
@pytest.mark.parametrize("name", KEEPING)
def test_all_that_a_run_keeps_is_counted(project, name):
    source, kept_mib = KEEPING[name]
    report = fit(project, f"from collections import deque\nkept = []\n{source}", "--gpu=80GiB", "--time=4", expect=0)

    assert report["peak_allocated"] == pytest.approx((kept_mib + 25) * MIB, rel=0.05) and report["is_whole"]


@pytest.mark.variant
def test_a_script_that_needs_each_step_is_rehearsed_with_no_counter_moved_and_that_is_said(project):
    source = """
        losses = {}
        for step in range(100_000):
            losses[step] = train()
            losses[max(0, step - 2)]
        evaluate()
    """
    report = fit(project, source, "--gpu=80GiB", expect=0)

    assert report["peak_phase"] == "evaluation" and "KeyError" in report["outcome"] and not report["is_whole"]


@pytest.mark.variant
@pytest.mark.parametrize(
    "condition", ["step in {70_000, 80_000}", "0.7 <= step / 100_000 < 0.8", "step % 70_000 == 0 < step"]
)
def test_the_first_step_that_fails_is_named(project, condition):
    source = f"for step in range(100_000):\n    if {condition}:\n        evaluate()\n    train()"

    assert fit(project, source, "--time=4", expect=1)["findings"][0]["step"] == 70_001


@pytest.mark.variant
def test_a_size_that_follows_a_while_loops_counter_is_seen_at_its_largest_and_yaml_saves_the_counter(project):
    source = """
        import yaml
        step = 0
        while step < 100_000:
            train(torch.ones(8 + 2048 * (step // 30_000), 1024))
            step += 1
        print(yaml.safe_dump({"steps": step}))
    """
    report = fit(project, source, "--time=4", expect=0)

    assert report["input_shape"] == [8 + 3 * 2048, 1024] and "steps: 100000" in report["output"]


@pytest.mark.variant
def test_a_script_that_exits_with_an_error_after_training_is_judged_as_far_as_it_came(project):
    report = fit(project, "for _ in range(5):\n    train()\nsys.exit('no metric')", expect=0)

    assert not report["is_whole"] and "exit code 1" in report["outcome"]


def test_a_batch_is_padded_in_every_dimension(project):
    source = """
        images = [torch.zeros(120, 60) if index == 7 else torch.zeros(75, 133) for index in range(400)]
        pad = lambda batch: torch.zeros(len(batch), *map(max, zip(*(one.shape for one in batch))), 1)
        head = nn.Linear(1, 1).cuda()
        for batch in torch.utils.data.DataLoader(images, 4, shuffle=True, collate_fn=pad):
            head(batch.cuda()).sum().backward()
    """

    assert fit(project, source, "--time=2", expect=0)["input_shape"] == [4, 120, 133, 1]


@pytest.mark.variant
@pytest.mark.parametrize(("width", "expect"), [(64, 0), (4 * 2**20, 2)])
def test_a_size_that_depends_on_values_stops_it_only_where_it_decides(project, width, expect):
    source = f"""
        import torchmetrics
        scores, labels = model(torch.ones(99, 1024).cuda()), torch.arange(99).cuda() % 10
        torchmetrics.Accuracy("multiclass", num_classes=10).cuda()(scores[:, :10].argmax(1), labels)
        torchmetrics.Accuracy("binary").cuda()(scores[:, 0].sigmoid(), labels % 2)
        kept = scores[:, 0].unique()[:, None].repeat(1, {width})
    """
    report = fit(project, source, expect=expect)

    assert not expect or (report["error"].startswith("cannot tell") and report["peak_reserved_so_far"] < 99 * MIB)


@pytest.mark.variant
def test_a_full_graph_has_no_batch_to_halve(project):
    source = """
        class Convolution(nn.Linear):
            def forward(self, nodes, edges):
                return torch.zeros_like(nodes).index_add(0, edges[1], super().forward(nodes)[edges[0]])
        layer, nodes, edges = Convolution(1024, 1024).cuda(), torch.ones(99_999, 1024).cuda(), torch.ones(2, 9).long()
        for _ in range(3):
            layer(nodes, edges.cuda()).sum().backward()
    """
    report = fit(project, source, expect=1)

    assert report["batch_size"] is None and "Halve" not in json.dumps(report["findings"])


@pytest.mark.parametrize(
    "words", [["fit", "--json", "gone.py"], ["explain", "--json", "gone"], ["compare", "--json"], ["fix", "--json"]]
)
def test_with_json_every_exit_prints_an_object(project, words):
    done = project.oomwise(*words)

    assert done.returncode == 2 and json.loads(done.stdout)["error"] in done.stderr
