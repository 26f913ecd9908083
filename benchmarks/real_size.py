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


def longformer(*options):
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
        per_device_train_batch_size=30,
        gradient_accumulation_steps=2,
        gradient_checkpointing="checkpointing" in options,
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


def fit(card, *arguments, variables={}):  # noqa: B006
    command = [*OOMWISE, "fit", "--json", f"--gpu={card}", *arguments]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | variables).stdout)
    device = report["devices"]["0"]
    sizes = [device[key] for key in ("peak_allocated", "peak_reserved", "resumed_reserved")]
    verdict = ", ".join(finding["cause"] for finding in report["findings"]) or "fits"
    label = " ".join((*arguments[arguments.index(__file__) + 1 :], *variables.values()))
    print(f"| {label} | {' | '.join(f'{size / GIB:.1f}' if size else '' for size in sizes)} | {verdict} |", flush=True)


def main():
    print("| Job | Allocated, GiB | Reserved | Reserved on resume | Verdict |\n|---|---|---|---|---|")
    os.chdir(tempfile.gettempdir())
    fit("a100-80gb", __file__, "longformer")
    fit("a100-80gb", __file__, "longformer", "checkpointing")
    ranks = ("--gpus=4", f"--steps={STEPS}", __file__, "mbart")
    fit("a100-40gb", *ranks)
    fit("a100-40gb", *ranks, "resumed")
    fit("a100-40gb", *ranks, "resumed", variables={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


if __name__ == "__main__":
    {"longformer": longformer, "mbart": mbart}[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()
