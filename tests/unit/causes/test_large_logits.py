import pytest
from cause_evidence import Run, found, names
from log_samples import MAIN, explain, message, process, traceback

from oomwise.evidence.records import Batch

LOSS, ATTENTION, UNKNOWN = "F.cross_entropy(x, y)", "self.attention(x)", "f(x)"


def language_model(vocabulary=32_768, tokens=8000):
    return Run().model(vocabulary=vocabulary).add(Batch(0, 1, {"x": [1, tokens]}, tokens=tokens))


@pytest.mark.parametrize(
    ("vocabulary", "tokens", "phase", "expected"),
    [
        (32_768, 8000, "forward", ("large-logits", 3000, None)),
        (32_768, 7999, "forward", ("device-full", None, None)),
        (1000, 2**19, "backward", ("large-logits", 6000, None)),
        (999, 2**19, "backward", ("device-full", None, None)),
        (32_768, 8000, "save", ("device-full", None, None)),
    ],
)
def test_logits_that_are_three_tenths_of_a_death(vocabulary, tokens, phase, expected):
    assert found(language_model(vocabulary, tokens).fails(phase=phase).explain()) == [expected]


@pytest.mark.parametrize(("peak", "expected"), [(9200, ["large-logits"]), (9199, [])])
def test_a_run_that_survives_hears_of_them_only_near_the_limit(peak, expected):
    assert names(language_model().train(needs=peak - 100).explain()) == expected


@pytest.mark.parametrize(
    ("request_mib", "line", "tokens"),
    [
        (512, UNKNOWN, "4,096"),
        (512, ATTENTION, None),
        # The allocator rounds a request up to 2 MiB.
        (513.9, UNKNOWN, "4,096"),
        (514.1, UNKNOWN, None),
        (64, LOSS, "512"),
        (62, LOSS, None),
        # An unusual count of tokens is believed only inside the loss.
        (700, LOSS, "5,600"),
        (700, UNKNOWN, None),
    ],
)
def test_a_log_whose_request_is_tokens_times_vocabulary(request_mib, line, tokens):
    error = message(request=request_mib / 1024, free=0.01, live=23, spare=0.01)
    _, *hints = explain("vocab_size: 32768\n" + traceback(MAIN, f"/work/run/fit.py:9 f {line}") + error).findings
    assert [hint.cause for hint in hints] == ["large-logits"] * bool(tokens)
    assert all(f"{tokens} tokens × a vocabulary of 32,768 × 4 bytes" in hint.summary for hint in hints)


@pytest.mark.parametrize(
    ("vocabulary", "error", "expected"),
    [
        (1000, message(), ["device-full", "large-logits"]),
        (999, message(), ["device-full"]),
        (1000, message(request=30), ["oversized-request", "large-logits"]),
        (1000, message(live=10, clauses=process(12, pid=7)), ["other-process"]),
    ],
)
def test_a_log_needs_a_vocabulary_and_a_device_of_its_own(vocabulary, error, expected):
    log = f"vocab_size: {vocabulary}\n" + traceback(MAIN, f"/work/run/fit.py:9 f {LOSS}") + error
    assert names(explain(log)) == expected


@pytest.mark.parametrize(
    ("tokens", "frames_below", "is_hinted"), [(32, 0, True), (31, 0, False), (35, 4, True), (35, 5, False)]
)
def test_a_log_needs_enough_tokens_and_the_loss_near_the_failure(tokens, frames_below, is_hinted):
    frames = traceback(MAIN, f"/work/run/fit.py:9 f {LOSS}", *[f"/work/run/fit.py:3 g {UNKNOWN}"] * frames_below)
    error = message(request=tokens * 4 / 1024, free=0.01, live=23, spare=0.01)  # 4 MiB a token, in half precision
    assert names(explain(f"vocab_size: {2**21}\n{frames}{error}")) == ["device-full", *["large-logits"] * is_hinted]
