"""How many of transformers' model types and timm's families get an answer from `fit`, given only a config.

    python fit_model_types.py [NAME…]

Each takes a step and is evaluated, with its default config cut to four layers, or whole if that fails. To spare an
import for each, they are forked from one rehearsal, on the CUDA engine. A default config that fails in the same way
with no oomwise, on the meta device, is broken and is not counted.
"""

import atexit
import collections
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback

MOST_LAYERS, LONGEST_S, PROCESSES = 4, 90, 2
KINDS = {"causal": "CausalLM", "seq2seq": "Seq2SeqLM", "vision": "ImageClassification"}


def all_names():
    import timm
    from transformers.models.auto import modeling_auto

    tables = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM", "vision": "IMAGE_CLASSIFICATION"}
    names = [
        f"{kind}/{one}" for kind in tables for one in getattr(modeling_auto, f"MODEL_FOR_{tables[kind]}_MAPPING_NAMES")
    ]
    firsts = (timm.list_models(module=family, pretrained=True)[:1] for family in timm.list_modules())
    return names + [f"timm/{name}" for first in firsts for name in first]


def shortened(config):
    layers = getattr(config, "num_hidden_layers", None)
    if isinstance(layers, int) and layers > MOST_LAYERS and "num_hidden_layers" in vars(config):
        lists = {name: one for name, one in vars(config).items() if isinstance(one, list) and len(one) == layers}
        vars(config).update({name: one[:MOST_LAYERS] for name, one in lists.items()}, num_hidden_layers=MOST_LAYERS)
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            shortened(part)
    return config


def train(name, device, is_whole):
    import timm
    import torch
    import transformers

    kind, _, model_type = name.partition("/")
    if kind == "timm":
        model = timm.create_model(model_type, pretrained=device == "cuda")
        inputs = {"x": torch.randn(2, *model.pretrained_cfg["input_size"])}
    else:
        auto, config = (
            getattr(transformers, f"AutoModelFor{KINDS[kind]}"),
            transformers.AutoConfig.for_model(model_type),
        )
        with torch.device(device):
            model = auto.from_config(config if is_whole else shortened(config))
        size = getattr(getattr(config, "vision_config", config), "image_size", 224)
        images = torch.randn(2, 3, *(size if isinstance(size, (list, tuple)) else (size, size)))
        tokens = torch.randint(5, 20, (2, 128))
        inputs = {"pixel_values": images} if kind == "vision" else {"input_ids": tokens}
        inputs |= {"decoder_input_ids": tokens} if kind == "seq2seq" else {}
    model, inputs = model.to(device).train(), {key: one.to(device) for key, one in inputs.items()}
    optimizer, output = torch.optim.AdamW(model.parameters()), model(**inputs)
    (output if kind == "timm" else output.logits).float().logsumexp(-1).mean().backward()
    optimizer.step()
    with torch.no_grad():
        model.eval()(**inputs)


def in_child(name, device, is_whole=True):
    """Returns the child's id and the error that it ended with."""
    ours, theirs = os.pipe()
    if not (pid := os.fork()):
        signal.alarm(LONGEST_S)
        try:
            train(name, device, is_whole)
        except Exception as error:
            traceback.print_exc()
            sys.last_value = error
            os.write(theirs, f"{type(error).__name__}: {error}"[:100].encode())
        atexit._run_exitfuncs()
        os._exit(0)
    os.close(theirs)
    os.waitpid(pid, 0)
    with open(ours, errors="replace") as pipe:
        return pid, pipe.read()


def rehearse(names):
    from oomwise import OomwiseError
    from oomwise.diagnose.verdicts.fit import explain_rehearsal
    from oomwise.evidence.rehearsal import Rehearsal, RehearsalPlan

    plan = RehearsalPlan.from_text(os.environ["OOMWISE_FIT"])
    for name in names:
        pid, error = in_child(name, "cuda", is_whole=False)
        if error:
            plan.result_path().with_name(f"result-{pid}.json").unlink(missing_ok=True)
            pid, error = in_child(name, "cuda")
        file = plan.result_path().with_name(f"result-{pid}.json")
        try:
            explain_rehearsal(Rehearsal.load(file), name, plan.card, 0)
            problem = None
        except (OomwiseError, OSError) as failure:
            problem = "it crashed or took too long" if isinstance(failure, OSError) else str(failure)
        file.unlink(missing_ok=True)
        print("RESULT", json.dumps([name, problem, error]), file=sys.stderr, flush=True)


def main(names):
    command = [sys.executable, "-m", "oomwise", "fit", "--engine=cuda", "--show-output", "--gpu=a100-80gb", __file__]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "a+", errors="replace") as log:
        parts = [names[first::PROCESSES] for first in range(PROCESSES)]
        for process in [subprocess.Popen([*command, "--rehearse", *one], cwd=folder, stderr=log) for one in parts]:
            process.wait()
        log.seek(0)
        results = [json.loads(line.partition("RESULT ")[2]) for line in log if "RESULT [" in line]
    counts = collections.defaultdict(collections.Counter)
    for name, problem, error in results:
        is_broken = bool(problem and error) and in_child(name, "meta")[1][:40] == error[:40]
        counts[name.partition("/")[0]]["broken" if is_broken else "missed" if problem else "answered"] += 1
        if problem:
            print(name, "is broken:" if is_broken else "got no answer:", problem, flush=True)
    for kind, count in counts.items():
        print(f"{kind}: {count['answered']} of {count['answered'] + count['missed']}, and {count['broken']} broken")


if __name__ == "__main__":
    every = all_names()
    import torch._dynamo  # noqa: F401  # each optimizer would import it
    import transformers.generation.utils
    import transformers.modeling_layers
    import transformers.modeling_utils  # noqa: F401

    rehearse(sys.argv[2:]) if sys.argv[1:2] == ["--rehearse"] else main(sys.argv[1:] or every)
