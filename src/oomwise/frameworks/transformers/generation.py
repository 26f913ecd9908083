"""`generate()` under `fit`: its first and its last tokens, since the most memory is needed at one of the two."""

import dataclasses
import sys
from types import ModuleType
from typing import Any

import torch

from oomwise._base.patching import Function, patched
from oomwise.simulate.fit import values
from oomwise.simulate.fit.session import RehearsalSession

_TOKENS_RUN = 3
_KEPT_FOR_EACH_TOKEN = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


@dataclasses.dataclass
class _Call:
    prompt_length: int = 0
    full_length: int = 0
    tokens_left: int = 0
    tokens_skipped: int = 0


def _lengthen_cache(cache: Any, tokens: int) -> None:
    cache = getattr(cache, "self_attention_cache", cache)
    for layer in getattr(cache, "layers", ()):
        # A static cache has its full size from the start, and a recurrent state does not grow.
        if getattr(layer, "keys", None) is not None and layer.keys.dim() > 2 and not layer.is_compileable:
            firsts = (one[..., :1, :] for one in (layer.keys, layer.values))
            layer.update(*(one.expand(*one.shape[:-2], tokens, -1) for one in firsts))


def _filled(sequences: torch.Tensor, prompt: Any, call: _Call, token: int) -> torch.Tensor:
    """Returns sequences of the full length, made of the prompt and one ordinary token."""
    filled = torch.full((len(sequences), call.full_length), token, device=sequences.device)
    if isinstance(prompt, torch.Tensor) and prompt.shape[1:] == (call.prompt_length,):
        filled[:, : call.prompt_length] = prompt.repeat_interleave(len(filled) // len(prompt), 0)
    return filled


def generate_at_its_longest(module: ModuleType, session: RehearsalSession) -> None:
    calls: list[_Call] = []
    can_skip = not sys.modules["transformers"].__version__.startswith("4.")  # its masks grow by one token at a time

    def generate(original: Function, model: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("assistant_model") or kwargs.get("prompt_lookup_num_tokens"):
            session.give_up("assisted generation, whose steps depend on values")
        session.observer.loops.work_started(model)
        calls.append(call := _Call())
        guesses_before = dict(values.guesses)
        try:
            with patched(session.observer.loops, "is_paused", True):
                output = original(model, inputs, *args, **kwargs)
        except _Skipped:
            output = inputs if inputs is not None else kwargs["input_ids"]
        finally:
            calls.pop()
        values.guesses.clear()
        values.guesses.update(guesses_before)
        session.log.note_feature("generation")
        prompt = None if model.config.is_encoder_decoder else kwargs.get("input_ids", inputs)
        token = model.config.get_text_config(decoder=True).vocab_size // 2
        if isinstance(output, torch.Tensor):
            return _filled(output, prompt, call, token)
        output["sequences"] = _filled(output.sequences, prompt, call, token)
        return output

    def note_length(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        config, call = original(model, *args, **kwargs), calls[-1]
        call.prompt_length, call.full_length = kwargs["input_ids_length"], config.max_length
        if session.rehearsal.skips_generation:
            raise _Skipped
        call.tokens_left = call.full_length - call.prompt_length
        keeps_all = config.return_dict_in_generate and any(getattr(config, name) for name in _KEPT_FOR_EACH_TOKEN)
        if config.use_cache and not keeps_all and can_skip:
            call.tokens_skipped = max(0, call.tokens_left - _TOKENS_RUN)
            call.tokens_left -= call.tokens_skipped
        return config

    def goes_on(*_: Any, **__: Any) -> bool:
        calls[-1].tokens_left -= 1
        return calls[-1].tokens_left >= 0

    def skip_ahead(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        call = calls[-1]
        tokens, call.tokens_skipped = call.tokens_skipped, 0
        inputs = original(model, *args, **kwargs | ({"num_new_tokens": tokens + 1} if tokens else {}))
        for cache in (inputs.get(name) for name in ("cache", "past_key_values") if tokens):
            _lengthen_cache(cache, tokens)
        return inputs

    mixin, patches = module.GenerationMixin, session.patches
    patches.wrap(mixin, "generate", generate)
    patches.wrap(mixin, "_prepare_generated_length", note_length)
    patches.wrap(mixin, "_has_unfinished_sequences", goes_on)
    patches.wrap(mixin, "_update_model_kwargs_for_generation", skip_ahead)


class _Skipped(Exception):
    """The job generates with vLLM, whose memory is counted as a whole."""
