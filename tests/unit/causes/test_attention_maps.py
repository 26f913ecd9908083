import pytest
from cause_evidence import SIDES, Run, found


def maps(run, size, **fields):
    return run.part(size, "activations", is_attention=True, module="net.attention", shape=[8, 512, 512], **fields)


@pytest.mark.parametrize(("size", "is_found"), SIDES)
def test_saved_maps(size, is_found):
    report = (run := Run()).dies_with(maps(run, size)).explain()
    assert found(report)[:-1] == [("attention-maps", size, "net.attention")] * is_found


@pytest.mark.parametrize(
    ("is_torchs", "is_hugging_faces", "words"),
    [(True, False, "need_weights=False"), (False, True, '"sdpa"'), (False, False, "scaled_dot_product_attention")],
)
def test_the_advice_suits_the_code_that_made_them(is_torchs, is_hugging_faces, words):
    run = Run().model(can_checkpoint=is_hugging_faces)
    assert words in run.dies_with(maps(run, 6000, returns_attention=is_torchs)).explain().findings[0].fix
