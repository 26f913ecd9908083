import pytest
from hypothesis import given
from hypothesis import strategies as st
from log_samples import causes, explain, message, prefixed, steps, words

OLD = (
    "ValueError: The model's max seq len (65536) is larger than the maximum number of tokens that can be stored in "
    "KV cache ({}). Try increasing `gpu_memory_utilization` or decreasing `max_model_len`."
)
NEW = (
    "ValueError: To serve at least one request with the model's max seq len (65536), (8.00 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (3.10 GiB). Based on the available memory, the estimated "
    "maximum model length is {}. Try increasing `gpu_memory_utilization`."
)
NO_BLOCKS = "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`.\n"


@pytest.mark.parametrize(
    ("log", "says"),
    [
        (NO_BLOCKS, "Raise gpu_memory_utilization"),
        (NEW.partition(" Based")[0], "Lower max_model_len"),
        ("ValueError: max_num_seqs (512) exceeds available Mamba cache blocks (90).", "Lower max_num_seqs"),
        ("RuntimeError: Aborted due to the lack of CPU swap space. Please increase the swap", "Raise swap_space"),
        ("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", "Raise --mem-fraction"),
        ("AssertionError: Memory pool size is too small", "Raise --mem-fraction"),
        ("RuntimeError: Not enough GPU memory for hybrid (mamba/linear-attention) state cache.", "--max-running"),
        ("RuntimeError: Decode out of memory. Try to lower your batch size.\nTry to allocate 9 tokens.", "--max-run"),
        ("ValueError: Insufficient memory to allocate KV-caches. Required: 9, Available: 4", "tensor_parallel"),
        ("MemoryError: Not enough memory for the cache: 90 MB are available but a batch", "max_batch_tokens"),
    ],
)
def test_each_engine_gets_its_own_setting(log, says):
    (finding,) = explain(steps(300, 310) + log).findings

    assert finding.cause == "kv-cache-too-small"
    assert says in words(finding) and "accumulate" not in finding.fix


@given(
    st.sampled_from([OLD, NEW]),
    st.integers(1, 10**8),
    st.integers(12, 400),
    st.sampled_from(
        ["", "ERROR 03-04 10:11:12 engine.py:389] ", "(EngineCore pid=7) ERROR 03-04 10:11:12 [core.py:9] "]
    ),
)
def test_the_length_that_fits_is_read_at_any_width(wording, tokens, width, prefix):
    text = wording.format(tokens)
    log = prefixed(prefix, "".join(f"{text[at : at + width]}\n" for at in range(0, len(text), width)))

    assert f"max_model_len={tokens}\n" in explain(log).findings[0].fix


def test_the_source_line_that_raises_it_is_no_error():
    assert causes('    raise ValueError("No available memory for the cache blocks. "\nKeyError: 3\n') == []


def test_it_is_listed_after_an_allocator_s_error():
    assert causes(message() + NO_BLOCKS) == ["device-full", "kv-cache-too-small"]
