"""A million real steps with seeded spikes: the recording's size, the spikes kept, the time to its verdict and page."""

import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 1_000_000
SPIKES = sorted(random.Random(0).sample(range(2, STEPS), 1000))
OOMWISE = [sys.executable, "-m", "oomwise"]


def train():
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Linear(16, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    spikes, usual = set(SPIKES), torch.ones(4, 16)
    for step in range(1, STEPS + 1):
        # Above malloc's largest threshold for mapping a block, so that each spike is given back.
        model(torch.ones(600_000, 16) if step in spikes else usual).mean().backward()
        optimizer.step()


def kept_spikes(folder):
    steps = set()
    for file in folder.glob("*-process-*.jsonl"):
        for record in map(json.loads, file.read_text().splitlines()):
            if record["kind"] == "block":
                steps.update(spike[0] for spike in record.get("spikes", []))
                if record["first"] == record["last"]:
                    steps.add(record["first"])
    return steps


def seconds_to_open(page_file):
    """From the request until every chart is drawn, in a new tab of a running browser."""
    from playwright.sync_api import sync_playwright

    times_s = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(5):
            page, began = browser.new_page(offline=True), time.perf_counter()
            page.goto(page_file.as_uri())
            page.wait_for_selector("body[data-drawn]")
            times_s.append(time.perf_counter() - began)
    return statistics.median(times_s)


def main():
    with tempfile.TemporaryDirectory() as name:
        subprocess.run([*OOMWISE, "run", "--out", name, __file__, "train"], capture_output=True, check=True)
        began = time.perf_counter()
        report = subprocess.run([*OOMWISE, "explain", "--json", name], capture_output=True, check=True).stdout
        explain_s = time.perf_counter() - began
        print(json.loads(report)["outcome"])
        print(f"Recording: {sum(file.stat().st_size for file in Path(name).iterdir()) / 1e6:.1f} MB")
        print(f"Spikes kept: {len(kept_spikes(Path(name)) & set(SPIKES))} of {len(SPIKES)}")
        print(f"Explained in {explain_s:.2f} s")
        page_file, began = Path(name, "report.html"), time.perf_counter()
        subprocess.run([*OOMWISE, "explain", "--html", page_file, name], capture_output=True, check=True)
        print(f"Page of {page_file.stat().st_size / 1e6:.1f} MB written in {time.perf_counter() - began:.2f} s")
        print(f"Page opened in {seconds_to_open(page_file):.2f} s")


if __name__ == "__main__":
    train() if sys.argv[1:] else main()
