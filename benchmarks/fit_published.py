"""The error of `fit`, MemTracker and torch-preflight against peaks that others published for real GPUs.

It needs no GPU, but Python 3.11, a CUDA build of torch, torchvision, transformers, peft, bitsandbytes, timm and
deepspeed.
torch-preflight needs torch and timm too, for the models that it does not know by name.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import tomllib

from oomwise.evidence.cards import find_card

FOLDER = Path(__file__).resolve().with_name("published")
ROWS = tomllib.loads((FOLDER / "rows.toml").read_text())["rows"]
TIMEOUT_S = 600


class NoAnswerError(Exception):
    pass


def output_of(command, environment):
    try:
        result = subprocess.run(
            command, cwd=FOLDER, env=os.environ | environment, capture_output=True, text=True, timeout=TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"it took over {TIMEOUT_S} s") from None
    # Both estimators exit with 1 for a job that does not fit, which is still an answer.
    if result.returncode == 0 or (result.returncode == 1 and result.stdout.startswith("{")):
        return result.stdout
    lines = (result.stdout + result.stderr).strip().splitlines() or [f"it exited with {result.returncode}"]
    raise NoAnswerError(next((line for line in reversed(lines) if "Error" in line or "Exception" in line), lines[-1]))


def fit(name):
    row = ROWS[name]
    # More steps than any job takes, so that each reaches its evaluation.
    command = [sys.executable, "-m", "oomwise", "fit", "--json", "--steps", "4", "--gpu", row["card"]]
    command += ["--gpus", str(row["gpus"])] if row["gpus"] > 1 else []
    answer = json.loads(output_of([*command, "jobs.py", name], row.get("environment", {})))
    return answer["devices"]["0"][f"peak_{row['counter']}"]


def mem_tracker(name):
    """It has one figure, the bytes of live tensors, whichever counter the row names."""
    row = ROWS[name]
    card = find_card(row["card"])
    # Fake CUDA tensors still ask the driver which kernels the card has.
    command = [sys.executable, "-m", "oomwise.null_card", f"architecture={card.major}{card.minor}"]
    command += [f"memory_bytes={card.total_memory}", sys.executable, "mem_tracker.py", name]
    return int(output_of(command, {"WORLD_SIZE": str(row["gpus"]), "RANK": "0", "LOCAL_RANK": "0"}).split()[-1])


def preflight(name, program):
    row = ROWS[name]
    if "preflight" not in row:
        raise NoAnswerError("it has no setting for 4-bit weights")
    command = [program, "estimate", "--format", "json", "--gpu", row["card"], "--world-size", str(row["gpus"])]
    parts = json.loads(output_of([*command, *row["preflight"].split()], {"PYTHONPATH": str(FOLDER)}))["breakdown"]
    if not parts["activations"]:
        raise NoAnswerError("it could not size the activations")
    # Its total is for the whole process, so the parts that the row's counter cannot see are left out.
    unseen = {"CUDA_context"} if row["counter"] == "reserved" else {"CUDA_context", "fragmentation"}
    return sum(size for part, size in parts.items() if part not in unseen)


def print_medians(errors, names):
    common = [name for name in names if all(name in answered for answered in errors.values())]
    groups = {
        "Rows that it answered": names,
        "Rows that all answered": common,
        # MemTracker does not claim to predict reserved memory.
        "Of those, rows of allocated memory": [name for name in common if ROWS[name]["counter"] == "allocated"],
    }
    print(f"\n| Median absolute error | {' | '.join(errors)} |\n|---|{'---|' * len(errors)}")
    for title, group in groups.items():
        columns = [[abs(answered[name]) for name in group if name in answered] for answered in errors.values()]
        cells = [f"{statistics.median(column):.1%} of {len(column)} rows" if column else "none" for column in columns]
        print(f"| {title} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="a name in published/rows.toml; by default, all")
    parser.add_argument("--preflight", default="torch-preflight", metavar="PATH", help="skipped if it is not there")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}: choose from {', '.join(ROWS)}")
    names, tools = arguments.rows or list(ROWS), {"fit": fit, "MemTracker": mem_tracker}
    if program := shutil.which(arguments.preflight):
        tools["torch-preflight"] = lambda name: preflight(name, os.path.abspath(program))
    else:
        print(f"Skipping torch-preflight: {arguments.preflight} was not found.", file=sys.stderr)

    errors, reasons = {tool: {} for tool in tools}, []
    print(f"| Row | Card | Counter | Published | {' | '.join(tools)} |\n|---|---|---|---|{'---|' * len(tools)}")
    for name in names:
        row = ROWS[name]
        card = f"{row['gpus']} × " * (row["gpus"] > 1) + row.get("measured_on", row["card"])
        cells = [name, card, row["counter"], f"{row['published'] / 2**30:.2f} GiB"]
        for tool, predict in tools.items():
            try:
                errors[tool][name] = predict(name) / row["published"] - 1
                cells.append(f"{errors[tool][name]:+.1%}")
            except NoAnswerError as reason:
                cells.append("no answer")
                reasons.append(f"- {tool} has no answer for {name}: {str(reason)[:200]}")
        print(f"| {' | '.join(cells)} |", flush=True)
    print_medians(errors, names)
    print("", *reasons, sep="\n")


if __name__ == "__main__":
    main()
