"""The peak that `fit` foretells, beside the peak of the same script on the CUDA device that torch sees."""

import json
import subprocess
import sys

# What builds the model, with `nn` and `models` in scope, the batch's shape, and whether autocast is on.
ENCODER = "nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True), 12)"
JOBS = {
    "Encoder, fp32": (ENCODER, (16, 512, 1024), False),
    "Encoder, autocast": (ENCODER, (16, 512, 1024), True),
    "ResNet-50, fp32": ("models.resnet50()", (32, 3, 224, 224), False),
    "ViT-B/16, autocast": ("models.vit_b_16()", (32, 3, 224, 224), True),
}


def train(name):
    import torch
    from torchvision import models

    expression, shape, autocasts = JOBS[name]
    model = eval(expression, {"nn": torch.nn, "models": models}).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        with torch.autocast("cuda", torch.float16, enabled=autocasts):
            loss = model(torch.randn(shape, device="cuda")).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    print(json.dumps([total_bytes, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]))


def output_of(*arguments):
    return json.loads(subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, check=True).stdout)


def main():
    print("| Job | Peak allocated | `fit` | Peak reserved | `fit` |\n|---|---|---|---|---|")
    for name in JOBS:
        total_bytes, *real = output_of(__file__, name)
        device = output_of("-m", "oomwise", "fit", f"--gpu={total_bytes}", "--json", __file__, name)["devices"]["0"]
        pairs = zip(real, (device["peak_allocated"], device["peak_reserved"]), strict=True)
        cells = [f"{size / 2**20:,.0f} MiB | {foretold / size - 1:+.1%}" for size, foretold in pairs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
