"""Two reported failures at their real size, on the null card. Run it with a CUDA build of torch.

Longformer-large was reported to train on an 80 GB A100 and to die when resumed. mBART-50 was reported to die late on
four 40 GB A100s, with 20 GiB allocated and 36 GiB reserved.
"""

import json
import os
import random
import subprocess
import sys
import tempfile

GIB = 2**30
OOMWISE = (sys.executable, "-m", "oomwise")
TOKENS_PER_BATCH = 2048
STEPS = 150
SMALL_CARD = "21GiB"


def longformer(rows_per_batch):
    import transformers

    config = transformers.LongformerConfig(
        hidden_size=1024,
        num_hidden_layers=24,
        num_attention_heads=16,
        intermediate_size=4096,
        vocab_size=50_265,
        max_position_embeddings=4098,
    )
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=int(rows_per_batch),
        gradient_accumulation_steps=2,
        fp16=True,
        report_to="none",
    )
    rows = [{"input_ids": [5] * 1024, "labels": 0}] * 600
    transformers.Trainer(
        transformers.LongformerForSequenceClassification(config), arguments, train_dataset=rows
    ).train()


def mbart(*options):
    import torch
    import transformers

    torch.distributed.init_process_group("nccl")
    with torch.device("cuda"):
        model = transformers.MBartForConditionalGeneration(transformers.MBartConfig(vocab_size=250_054))
    parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    rolls = random.Random(0)

    def step():
        length = rolls.randint(12, 256)
        rows = TOKENS_PER_BATCH // length
        source, target = (torch.full((rows, size), 5).cuda() for size in (rolls.randint(length // 2, length), length))
        loss = parallel(input_ids=source, decoder_input_ids=target, labels=target).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if "resumed" in options:
        step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
        optimizer.state.clear()
        torch.cuda.empty_cache()
        checkpoint = torch.load("last.pt", map_location="cuda")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    for _ in range(STEPS):
        step()


def fit(card, *arguments):
    command = [*OOMWISE, "fit", "--json", f"--gpu={card}", *arguments]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    device = report["devices"]["0"]
    sizes = [device[key] for key in ("peak_allocated", "peak_reserved", "resumed_reserved")]
    show(f"fit: {' '.join(arguments[arguments.index(__file__) + 1 :])}", sizes, report)


def run_mbart(*flags, settings=""):
    """Runs one rank, which holds as much as each of four does, on a card that is too small for its cache."""
    card = [sys.executable, "-m", "oomwise.null_card", f"memory_bytes={SMALL_CARD}"]
    variables = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29533"}
    variables |= {"PYTORCH_CUDA_ALLOC_CONF": settings}
    with tempfile.TemporaryDirectory() as folder:
        command = [*card, *OOMWISE, "run", "--out=recording", *flags, __file__, "mbart", "resumed"]
        subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True)
        explained = subprocess.run([*OOMWISE, "explain", "--json", "recording"], cwd=folder, stdout=subprocess.PIPE)
    report = json.loads(explained.stdout)
    device = report["devices"]["0"]
    show(
        f"run on {SMALL_CARD}: {settings}{''.join(flags)}",
        [device["peak_allocated"], device["peak_reserved"], 0],
        report,
    )
    print(report["outcome"], *(finding["summary"] for finding in report["findings"]), file=sys.stderr)


def show(label, sizes, report):
    verdict = ", ".join(
        [("out of memory" if report["out_of_memory"] else "fits"), *(one["cause"] for one in report["findings"])]
    )
    print(f"| {label} | {' | '.join(f'{size / GIB:.1f}' if size else '' for size in sizes)} | {verdict} |", flush=True)


def main():
    print("| Job | Allocated, GiB | Reserved | Reserved on resume | Verdict |\n|---|---|---|---|---|")
    for rows_per_batch in ("30", "24"):
        fit("a100-80gb", __file__, "longformer", rows_per_batch)
    for options in ([], ["resumed"]):
        fit("a100-40gb", "--gpus=4", f"--steps={STEPS}", __file__, "mbart", *options)
    run_mbart()
    run_mbart(settings="expandable_segments:True")
    run_mbart("--protect")


if __name__ == "__main__":
    {"longformer": longformer, "mbart": mbart}[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()
