"""Whether a request has the size of tokens × vocabulary."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from oomwise._base.sizes import MIB
from oomwise.diagnose.logs.failure_context import FailureContext

_SMALLEST_BYTES = 64 * MIB
_SEGMENT_ROUNDING_BYTES = 2 * MIB
_VALUE_BYTES = (4, 2)
_FEWEST_TOKENS = 32
_USUAL_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
_USUAL_LENGTHS = tuple(2**power for power in range(7, 18))
_LOSS = re.compile(r"(?i)cross_?entropy|log_?softmax|logsumexp|nll_loss|lm_head|logits|CausalLMLoss")
_INNER_LAYER = re.compile(r"(?i)att(?:entio)?n|conv\d|norm|mlp|_proj|embed")
_OTHER_PHASES = ("data", "save", "load", "optimizer")
_INNERMOST_FRAMES = 5


class Factors(NamedTuple):
    tokens: int
    vocabulary: int
    value_bytes: int


def _token_counts(scene: FailureContext) -> Iterator[int]:
    """A causal loss drops one position from each row."""
    batches, lengths = (*scene.setup.batch_sizes, *_USUAL_BATCHES), (*scene.setup.lengths, *_USUAL_LENGTHS)
    return (batch * (length - shift) for shift in (0, 1) for batch in batches for length in lengths)


def factor_request(scene: FailureContext) -> Factors | None:
    """The printed size is so coarse that some count of tokens always fits, so it must be a likely count."""
    event = scene.event
    requested, error_bytes = event.figures.requested, event.details.request_error_bytes
    if not requested or requested < _SMALLEST_BYTES:
        return None
    innermost = " ".join(f"{frame.function} {frame.code}" for frame in event.frames[-_INNERMOST_FRAMES:])
    is_in_loss = _LOSS.search(innermost) is not None
    if not is_in_loss and (scene.phase in _OTHER_PHASES or _INNER_LAYER.search(innermost)):
        return None
    rounding_bytes = 0 if event.sign.where in ("host", "mps") else _SEGMENT_ROUNDING_BYTES - 1
    least, most = requested - error_bytes - rounding_bytes, requested + error_bytes
    shapes = [(vocabulary, size) for vocabulary in sorted(scene.setup.vocabularies) for size in _VALUE_BYTES]
    for tokens in _token_counts(scene) if shapes else ():
        for vocabulary, size in shapes:
            if tokens >= _FEWEST_TOKENS and least <= tokens * vocabulary * size <= most:
                return _widest(Factors(tokens, vocabulary, size))
    for vocabulary, size in shapes if is_in_loss or least == most else ():
        tokens = most // (vocabulary * size)
        if tokens >= _FEWEST_TOKENS and tokens * vocabulary * size >= least:
            return Factors(tokens, vocabulary, size)
    return None


def _widest(factors: Factors) -> Factors:
    """Twice the tokens in half precision is the same size, and losses are mostly taken in float32."""
    tokens, vocabulary, value_bytes = factors
    return Factors(tokens // 2, vocabulary, 4) if value_bytes == 2 and tokens % 2 == 0 else factors
