"""Pieces of training scripts that several test modules build on."""

LLAMA = """
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments, set_seed
set_seed(0)
def llama(vocabulary, width=32):
    config = LlamaConfig(vocab_size=vocabulary, hidden_size=width, intermediate_size=width, num_hidden_layers=1,
                         num_attention_heads=2, num_key_value_heads=2)
    return LlamaForCausalLM(config)
def word_tokenizer():
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate("?#.abcdefg")}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="?", pad_token="#", eos_token=".")
def rows(count):
    return [{"input_ids": row, "labels": row} for row in torch.randint(0, 100, (count, 16))]
QUIET = dict(output_dir="out", report_to="none", disable_tqdm=True)
"""
RESUME = """
import torch
from torch import nn
model = nn.Sequential(*[nn.Linear(3072, 3072) for _ in range(3)])
optimizer = torch.optim.Adam(model.parameters(), fused=True)
path = "last.pt"
def train(steps):
    for _ in range(steps):
        model(torch.randn(2, 3072)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""

SAVE = 'torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)\n'

DEEP_MODEL = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 256), *[nn.Tanh() for _ in range(12)], nn.Linear(256, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train_on(frames):
    optimizer.zero_grad()
    model(frames).square().mean().backward()
    optimizer.step()
"""
