import pytest
from cause_evidence import SIDES, Run, found, names


@pytest.mark.parametrize(("size", "is_found"), SIDES)
def test_half_of_float64_is_waste(size, is_found):
    report = (run := Run()).dies_with(run.part(2 * size, holder="images", float64_bytes=2 * size)).explain()
    assert found(report)[:-1] == [("wide-dtype", size, "images")] * is_found


def test_a_model_in_float64_is_a_choice():
    run = Run()
    parts = run.part(6000, holder="images", float64_bytes=6000), run.part(1, "parameters", float64_bytes=1)
    assert names(run.dies_with(*parts).explain()) == ["device-full"]


@pytest.mark.parametrize(("is_frozen", "dtype"), [(True, "bfloat16"), (True, None), (False, "bfloat16")])
def test_frozen_weights_under_autocast_count_with_their_copies(is_frozen, dtype):
    run = Run()
    parts = run.part(4000, "parameters", is_frozen=is_frozen, dtype="float32"), run.part(1500, "autocast copies")
    report = run.dies_with(*parts, mixed_precision=dtype).explain()
    assert found(report)[:-1] == [("wide-dtype", 3500, None)] * bool(is_frozen and dtype)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 3000), ("int64", 3500)])
def test_pixels_in_a_wider_dtype(dtype, size):
    report = (run := Run()).dies_with(run.part(4000, holder="frames", dtype=dtype, holds_bytes=True)).explain()
    assert found(report)[0] == ("wide-dtype", size, "frames") and "uint8" in report.findings[0].fix
