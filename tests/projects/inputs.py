"""Makes the data, the configs and the tokenizers that the real projects are given. No weights are needed."""

import json
import random

WORDS = [f"w{number}" for number in range(200)]
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "vocab_size": 32_000}
LLAMA |= {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 2, "num_attention_heads": 8}


def text(rng, most_words):
    return " ".join(rng.choices(WORDS, k=rng.randint(5, most_words)))


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_rows(path, make_row, count=2000):
    rng = random.Random(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(make_row(rng)) + "\n" for _ in range(count)))


def write_tokenizer(folder):
    import tokenizers

    special = ["<pad>", "<s>", "</s>"]
    vocabulary = {word: number for number, word in enumerate(special + WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special)
    names = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    write_json(folder / "tokenizer_config.json", names | {"tokenizer_class": "PreTrainedTokenizerFast"})
    tokenizer.save(str(folder / "tokenizer.json"))


def write_language_model(folder):
    write_tokenizer(folder)
    write_json(folder / "config.json", LLAMA)


def write_images(folder, count, size=(96, 64)):
    from PIL import Image

    folder.mkdir(parents=True)
    for number in range(count):
        Image.new("RGB", size, (number % 256, 0, 0)).save(folder / f"{number}.jpg")
