import pytest
from log_samples import explain


@pytest.mark.parametrize(
    ("error", "says"),
    [
        ("\n    Some modules are dispatched on the CPU or the disk. Make sure you have", "llm_int8_enable_fp32_cpu"),
        ("You are attempting to load an FP8 model with a device_map that contains a CPU or disk device.", "more GPUs"),
        ("You can't train a model that has been loaded in 8-bit or 4-bit precision with CPU or disk offload.", "GPUs"),
        ("We need an `offload_dir` to dispatch this model according to this `device_map`", "offload_dir"),
        ("The current `device_map` had weights offloaded to the disk. Please provide an", "offload_folder"),
        ("You are trying to offload the whole model to the disk. Please use the", "disk_offload"),
        ("You can't move a model that has some modules offloaded to cpu or disk.", "remove the .to()"),
    ],
)
def test_each_refusal_gets_its_remedy(error, says):
    (finding,) = explain(f"ValueError: {error}\n").findings

    assert (finding.cause, finding.confidence) == ("model-too-large", "likely")
    assert says in finding.fix and "batch" not in finding.fix


def test_offloading_that_works_is_only_a_note():
    report = explain("Some parameters are on the meta device because they were offloaded to the cpu.\n")

    assert not report.findings and "did not all fit" in report.notes[0]
