"""The models that no library has. Each makes and frees the same tensors, in the same order, as the published one."""

import math

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

GPT2_VOCABULARY, LLAMA3_VOCABULARY = 50_257, 128_256


def timm_model(name):
    import timm

    return timm.create_model(name)


class PlainNorm(nn.LayerNorm):
    def forward(self, x):
        centre, spread = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, correction=0)
        standard = (x - centre) / (spread + self.eps).sqrt()
        return self.weight * standard + self.bias


class PlainGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


class PlainAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(768, 768, bias=False) for _ in range(3))
        self.out = nn.Linear(768, 768)
        self.register_buffer("future", torch.ones(1024, 1024).triu(1))

    def forward(self, x):
        length = x.shape[1]
        k, q, v = (layer(x).unflatten(2, (12, 64)).transpose(1, 2) for layer in (self.key, self.query, self.value))
        scores = q @ k.mT
        hidden = self.future.bool()[:length, :length]
        scores.masked_fill_(hidden, -math.inf)
        shares = (scores / 8).softmax(-1)
        shares = functional.dropout(shares, 0.1, self.training)
        return self.out((shares @ v).transpose(1, 2).flatten(2))


class FusedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.packed, self.out = nn.Linear(768, 3 * 768, bias=False), nn.Linear(768, 768)

    def forward(self, x):
        q, k, v = self.packed(x).unflatten(2, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1 * self.training, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class GptBlock(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.attention = FusedAttention() if fused else PlainAttention()
        self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU("tanh") if fused else PlainGelu(), nn.Linear(3072, 768))
        self.norms = nn.ModuleList((nn.LayerNorm if fused else PlainNorm)(768) for _ in range(2))

    def forward(self, x):
        for norm, branch in zip(self.norms, (self.attention, self.mlp), strict=True):
            x = functional.dropout(branch(norm(x)), 0.1, self.training) + x
        return x


class Gpt(nn.Module):
    """GPT-2 small with an untied head, in PyTorch's fused operators or in plain arithmetic."""

    def __init__(self, fused):
        super().__init__()
        self.words, self.places = nn.Embedding(GPT2_VOCABULARY, 768), nn.Embedding(1024, 768)
        self.blocks = nn.Sequential(*(GptBlock(fused) for _ in range(12)))
        self.norm = (nn.LayerNorm if fused else PlainNorm)(768)
        self.head = nn.Linear(768, GPT2_VOCABULARY, bias=False)

    def forward(self, tokens):
        words, places = self.words(tokens), self.places(torch.arange(tokens.shape[1], device=tokens.device))
        x = functional.dropout(words + places, 0.1, self.training)
        x = self.norm(self.blocks(x))
        return self.head(x)


class PostNormBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4096, 32, batch_first=True)
        self.first_norm, self.second_norm = nn.LayerNorm(4096), nn.LayerNorm(4096)
        self.mlp = nn.Sequential(nn.Linear(4096, 16_384), nn.GELU(), nn.Linear(16_384, 4096))

    def forward(self, x):
        # It returns its weights too, which keeps it off the fused kernels.
        mixed = self.attention(x, x, x)
        x = self.first_norm(x + mixed[0])
        return self.second_norm(x + self.mlp(x))


class PostNormTransformer(nn.Module):
    """6.9B parameters."""

    def __init__(self, checkpointed=True):
        super().__init__()
        self.checkpointed = checkpointed
        self.words, self.places = nn.Embedding(GPT2_VOCABULARY, 4096), nn.Embedding(512, 4096)
        self.blocks = nn.ModuleList(PostNormBlock() for _ in range(32))
        self.head = nn.Linear(4096, GPT2_VOCABULARY)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(x)


class PlainRmsNorm(nn.RMSNorm):
    def forward(self, x):
        wide = x.float()
        wide = wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()
        wide = wide.to(x.dtype)
        return wide * self.weight


def rotate(pair, turns):
    numbers = [torch.view_as_complex(x.float().unflatten(3, (-1, 2))) for x in pair]
    turned = [torch.view_as_real(x * turns).flatten(3) for x in numbers]
    return [x.to(pair[0].dtype) for x in turned]


class LlamaBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(4096, n, bias=False) for n in (4096, 1024, 1024, 4096))
        self.gate = nn.Linear(4096, 14_336, bias=False)
        self.down = nn.Linear(14_336, 4096, bias=False)
        self.up = nn.Linear(4096, 14_336, bias=False)
        self.first_norm, self.second_norm = PlainRmsNorm(4096), PlainRmsNorm(4096)

    def attend(self, x, turns):
        q, k, v = (layer(x).unflatten(2, (-1, 128)) for layer in (self.query, self.key, self.value))
        q, k = rotate((q, k), turns)
        # Four query heads share each key head, and each gets a copy.
        k, v = (shared[:, :, :, None].expand(-1, -1, -1, 4, -1).flatten(2, 3) for shared in (k, v))
        mixed = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def mlp(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))

    def forward(self, x, turns):
        x = x + self.attend(self.first_norm(x), turns)
        return x + self.mlp(self.second_norm(x))


class Llama(nn.Module):
    """Llama 3.1 8B, with rotary positions as complex numbers."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(LLAMA3_VOCABULARY, 4096)
        self.register_buffer("turns", torch.ones(1, 8192, 1, 64, dtype=torch.complex64))
        self.blocks = nn.ModuleList(LlamaBlock() for _ in range(32))
        self.norm, self.head = PlainRmsNorm(4096), nn.Linear(4096, LLAMA3_VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.words(tokens)
        for block in self.blocks:
            x = block(x, self.turns)
        x = self.norm(x)
        return self.head(x)
