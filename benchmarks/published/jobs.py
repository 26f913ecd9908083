"""The published jobs, rebuilt on random data: `python jobs.py ROW` runs the job of a row in rows.toml.

Each job is a generator, so that a tracker can step in without changing which tensors stay alive. It yields its model,
its optimizer and any batch that it keeps, and then yields after each pass through the model.
"""

import collections
import functools
import itertools
import os
import sys
import tempfile
from pathlib import Path

import models
import tomllib
import torch
from torch import distributed, nn
from torch._guards import active_fake_mode
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import wrap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

STEPS = 3
RANKS = int(os.environ.get("WORLD_SIZE", 1))
LAYERS_7B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32}
LAYERS_70B = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64}
CONFIGS = {
    "gpt2": {"model_type": "gpt2"},
    "gpt2-large": {"model_type": "gpt2", "n_embd": 1280, "n_layer": 36, "n_head": 20},
    # SDPA stands in for flash-attn, which builds no mask for a window. This window is as long as the batch anyway.
    "mistral-7b": {"model_type": "mistral", "num_key_value_heads": 8, "sliding_window": None} | LAYERS_7B,
    "llama-2-70b": {"model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 4096} | LAYERS_70B,
}


def from_config(name, **options):
    import transformers

    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIGS[name]), **options)


def from_pretrained(name, **options):
    import transformers

    # MemTracker cannot load without weights, but a model from the config has the same tensors.
    if active_fake_mode():
        if "quantization_config" in options:
            return quantized_fakes(from_config(name, dtype=options["dtype"]), options["quantization_config"])
        return from_config(name, **options)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**CONFIGS[name]).save_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def quantized_fakes(model, config):
    import bitsandbytes

    for block in model.model.layers:
        for name, layer in list(block.named_modules()):
            if isinstance(layer, nn.Linear):
                sizes = layer.in_features, layer.out_features
                options = {"quant_type": "nf4", "quant_storage": config.bnb_4bit_quant_storage}
                packed = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, **options)
                block.set_submodule(name, packed.cuda())
    model.is_loaded_in_4bit = True
    return model


def random_images(rows, classes, dtype=None, device="cuda"):
    return torch.randn(rows, 3, 224, 224, dtype=dtype, device=device), torch.randint(classes, (rows,), device=device)


@functools.cache
def mesh():
    return distributed.init_device_mesh("cuda", (RANKS,))


def shard(model, policy, **options):
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0, use_orig_params=True, **options)


def checkpoint_encoder_blocks(model):
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == "EncoderBlock")


def classifier(name, parallel=None, checkpointed=False, offloaded=False):
    import torchvision

    model = torchvision.models.get_model(name).cuda()
    if parallel == "ddp":
        model = nn.parallel.DistributedDataParallel(model, device_ids=[0])
    elif parallel == "fsdp":
        policy = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=10**6)
        model = shard(model, policy, cpu_offload=fsdp.CPUOffload(offloaded))
    if checkpointed:
        checkpoint_encoder_blocks(model)
    optimizer = torch.optim.Adam(model.parameters())
    images, labels = random_images(32, 1000)
    yield model, optimizer, images, labels
    for _ in range(STEPS):
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
        yield


def fine_tune(name, rows, qlora=False):
    """What SFTTrainer did in TRL 0.13, as a plain loop: later versions have other defaults and another loss."""
    import transformers

    options = {"dtype": torch.bfloat16}
    if qlora:
        options["device_map"] = {"": 0}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
            bnb_4bit_quant_storage=torch.bfloat16 if RANKS > 1 else torch.uint8,
        )
    model = from_pretrained(name, **options)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    policy, precision = wrap.ModuleWrapPolicy({type(model.model.layers[0])}), None
    if qlora:
        import peft

        model.enable_input_require_grads()
        adapter = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=[f"{part}_proj" for part in "qkvo"])
        model = peft.get_peft_model(model, adapter)
        if RANKS > 1:
            policy = peft.utils.other.fsdp_auto_wrap_policy(model)
            precision = fsdp.MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
        else:
            # Only an unsharded model has its norms widened.
            for module_name, module in model.named_modules():
                if module_name.endswith("norm"):
                    module.float()
    model = shard(model, policy, mixed_precision=precision, sync_module_states=True) if RANKS > 1 else model.cuda()
    model.train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    yield model, optimizer

    def loss_of(tokens):
        with torch.autocast("cuda", torch.bfloat16, enabled=qlora):
            output = model(input_ids=tokens, labels=tokens.clone(), use_cache=False)
        if qlora:
            # Accelerate widens whatever a model returns under autocast.
            output.logits.float()
        return output.loss

    for _ in range(STEPS):
        loss_of(torch.randint(32_000, (rows, 4096)).cuda()).backward()
        model.clip_grad_norm_(1.0) if RANKS > 1 else nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        yield


def keep_attention_and_odd_products():
    counters = collections.defaultdict(itertools.count)

    def policy(context, operator, *args, **kwargs):
        if operator is torch.ops.aten.mm.default:
            keep = next(counters[context.is_recompute]) % 2 == 0
        else:
            keep = operator is torch.ops.aten._scaled_dot_product_flash_attention.default
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def pretrain_llama():
    # The PyTorch of the measurement chose flash attention on an H100, and the policy saves only that kernel's output.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("meta"):
        model = models.Llama()
    options = {
        "mesh": mesh(),
        "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    }
    for index, block in enumerate(model.blocks):
        wrapped = checkpoint_wrapper(block, context_fn=keep_attention_and_odd_products, preserve_rng_state=False)
        model.blocks[index] = fsdp.fully_shard(wrapped, reshard_after_forward=index < 31, **options)
    # That PyTorch never resharded the root after the forward pass, whatever it was told.
    fsdp.fully_shard(model, reshard_after_forward=False, **options)
    model.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    yield model, optimizer
    for _ in range(STEPS):
        tokens, labels = (torch.randint(models.LLAMA3_VOCABULARY, (2, 8192)).cuda() for _ in range(2))
        optimizer.zero_grad()
        logits = model(tokens)
        loss = cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        del logits
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        yield


def zero3(bf16_state):
    import deepspeed

    model = models.PostNormTransformer()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True, "bf16_master_weights_and_grads": bf16_state, "bf16_optimizer_states": bf16_state},
        "torch_autocast": {"enabled": bf16_state, "dtype": "torch.bfloat16"},
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": True,
            "contiguous_gradients": True,
            "reduce_bucket_size": 50_000_000,
            "stage3_param_persistence_threshold": 0,
        },
    }
    # DeepSpeed's own AdamW must be compiled first. PyTorch's fused one has the same state, and no temporaries either.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    yield engine, optimizer
    for _ in range(STEPS):
        tokens = torch.randint(models.GPT2_VOCABULARY, (1, 512)).cuda()
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16_state):
            logits = engine(tokens)
            loss = cross_entropy(logits.flatten(0, 1), tokens.flatten().clone())
        loss.backward()
        engine.step()
        yield


def cifar_vit(dtype="float32", mixed=False):
    """The precision plugins and the FSDP strategy of Lightning Fabric, as plain PyTorch."""
    import torchvision

    dtype = getattr(torch, dtype)
    model = torchvision.models.vit_l_16(num_classes=10).to(dtype)
    if RANKS > 1:
        model = shard(model, wrap.ModuleWrapPolicy({type(model.encoder.layers[0])}))
        checkpoint_encoder_blocks(model)
    else:
        model.cuda()
    optimizer = torch.optim.Adam(model.parameters())
    # The scaler reads a value, which a fake tensor lacks.
    scaler = torch.amp.GradScaler(enabled=mixed and not active_fake_mode())
    yield model, optimizer

    def predict(images):
        with torch.autocast("cuda", enabled=mixed):
            return model(images.to(torch.float16 if mixed else dtype)).float()

    for _ in range(STEPS):
        images, labels = (part.cuda() for part in random_images(64, 10, device="cpu"))
        loss = cross_entropy(predict(images), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield
    model.eval()
    # The validation set of 5,000 images ends with a short batch.
    for rows in (64, 64, 5000 // RANKS % 64):
        images, labels = (part.cuda() for part in random_images(rows, 10, device="cpu"))
        with torch.no_grad():
            predict(images)
        yield


def built_on_card(name, rows, dtype="float32", mixed=False):
    dtype, reads_text = getattr(torch, dtype), name in CONFIGS
    with torch.device("cuda"):
        model = (from_config(name) if reads_text else models.timm_model(name)).to(dtype)
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=1e-4 if reads_text else 0)
    yield model, optimizer

    def loss_of_text():
        tokens, labels = (torch.randint(models.GPT2_VOCABULARY, (rows, 1024), device="cuda") for _ in range(2))
        return model(input_ids=tokens, labels=labels).loss, tokens, labels

    def loss_of_images():
        images, labels = random_images(rows, model.num_classes, dtype)
        logits = model(images)
        return cross_entropy(logits, labels), images, labels, logits

    for _ in range(STEPS):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            with torch.autocast("cuda", enabled=mixed):
                loss, *held = loss_of_text() if reads_text else loss_of_images()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        del loss, held
        yield


def calibration(name):
    reads_text = name in CONFIGS
    if reads_text:
        model = from_pretrained(name).cuda().train()
        batch = [torch.randint(models.GPT2_VOCABULARY, (8, 256), device="cuda")]
    else:
        import torchvision

        model = torchvision.models.get_model(name).cuda()
        batch = random_images(32, 1000)
    optimizer = torch.optim.AdamW(model.parameters())
    # The source asks in this way, and a T4 says yes, as it can emulate bf16.
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
    yield model, optimizer, *batch
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            if reads_text:
                output = model(input_ids=batch[0], labels=batch[0])
                loss = output.loss
            else:
                output, loss = None, cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        del output, loss
        yield


def book_gpt(fused):
    model = models.Gpt(fused).cuda().to(torch.bfloat16 if fused else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)
    yield model, optimizer

    def loss_of_a_batch():
        tokens, labels = (torch.randint(models.GPT2_VOCABULARY, (8, 1024)).cuda() for _ in range(2))
        return cross_entropy(model(tokens).flatten(0, 1), labels.flatten())

    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of_a_batch()
        loss.backward()
        optimizer.step()
        yield
        # The first step is followed by one batch of each split. The short sample that ends an epoch is left out.
        for _ in range(2 if step == 0 else 0):
            model.eval()
            with torch.no_grad():
                loss_of_a_batch()
            model.train()
            yield


def job_of(name):
    row = tomllib.loads(Path(__file__).with_name("rows.toml").read_text())["rows"][name]
    return globals()[row["job"]](**row.get("options", {}))


if __name__ == "__main__":
    if RANKS > 1:
        torch.cuda.set_device(0)
        distributed.init_process_group("nccl")
    for _ in job_of(sys.argv[1]):
        pass
