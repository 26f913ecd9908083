"""Small models, and ways to make them run out of memory at a chosen operator or size."""

import copy
import weakref

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint


def oom():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")


class FailAt(TorchDispatchMode):
    """Raises in place of the operators at these positions."""

    def __init__(self, *positions):
        super().__init__()
        self.positions, self.count = positions, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        if self.count - 1 in self.positions:
            raise oom()
        return op(*args, **kwargs or {})


class Cap(TorchDispatchMode):
    """Counts the bytes that operators make, exactly: the simulated GPU rounds them up to segments."""

    def __init__(self, limit_bytes=float("inf")):
        super().__init__()
        self.limit_bytes, self.live, self.peak_bytes, self.failures = limit_bytes, {}, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = {one.untyped_storage()._cdata for one in tree_leaves(args) if isinstance(one, torch.Tensor)}
        result = op(*args, **kwargs or {})
        for storage in (one.untyped_storage() for one in tree_leaves(result) if isinstance(one, torch.Tensor)):
            key = storage._cdata
            if key not in given and key not in self.live:
                total = sum(self.live.values()) + storage.nbytes()
                if total > self.limit_bytes:
                    self.failures += 1
                    raise oom()
                self.live[key], self.peak_bytes = storage.nbytes(), max(self.peak_bytes, total)
                weakref.finalize(storage, self.live.pop, key)
        return result


class Language(nn.Module):
    """Tied embeddings, and one block that is used twice. `reentrant` chooses a kind of checkpointing."""

    def __init__(self, reentrant=None, dropout=0.0, depth=1):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(13, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 8)) for _ in range(depth)
        )
        self.reentrant = reentrant

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in [*self.blocks, self.blocks[0]]:
            plain = self.reentrant is None
            hidden = hidden + (block(hidden) if plain else checkpoint(block, hidden, use_reentrant=self.reentrant))
        return hidden @ self.embed.weight.T

    def loss(self, batch):
        return F.cross_entropy(self(batch["tokens"]).flatten(0, 1), batch["targets"].flatten())


def language_batch(rows=6, length=7, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens, targets = torch.randint(0, 13, (2, rows, length), generator=generator)
    lengths = torch.randint(1, length + 1, (rows, 1), generator=generator)
    return {"tokens": tokens.clone(), "targets": targets.masked_fill(torch.arange(length) >= lengths, -100)}


def tokens_in(batch):
    return (batch["targets"] != -100).sum()


def refusing(loss_fn, most_rows, rows_of=lambda batch: len(batch["tokens"]), seen=None):
    """Runs out of memory on more rows than that."""

    def limited(batch):
        if seen is not None:
            seen.append(rows_of(batch))
        if rows_of(batch) > most_rows:
            raise oom()
        return loss_fn(batch)

    return limited


def gradients(model):
    return torch.cat([one.grad.to_dense().flatten() for one in model.parameters() if one.grad is not None]).clone()


def plain_gradients(model, loss_of, *batches):
    twin = copy.deepcopy(model)
    for batch in batches:
        loss = loss_of(twin, batch)
        loss.backward()
    return gradients(twin), loss.detach()


def error_of(found, expected):
    return float((found - expected).norm() / expected.norm())
