"""The weights do not fit on the GPUs, so `device_map` sent some elsewhere, where they cannot be used."""

from __future__ import annotations

from oomwise.diagnose.cause import AtDeath, Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.fixes import Advice, Command, Fix

_TEXT = "device_map found too little free memory for its weights"
_SEE_FREE = Command("Check that the GPU is free, and holds no earlier copy", "nvidia-smi", changes_results=False)
_SMALLER = Advice("Load the weights in a 16-bit dtype or in 4 bits, or give the job more GPUs", changes_results=True)

_BY_MESSAGE: dict[str, Fix] = {
    "quantized-offload": [
        _SEE_FREE,
        Advice(
            "If it only just misses, skip the margin that device_map keeps", 'device_map={"": 0}', changes_results=False
        ),
        Advice("Or use 4 bits in place of 8, a smaller model or more GPUs", changes_results=True),
        Advice(
            "For inference with bitsandbytes, the rest can stay in RAM, in 32 bits",
            "BitsAndBytesConfig(..., llm_int8_enable_fp32_cpu_offload=True)",
            changes_results=True,
        ),
    ],
    "disk-offload": [
        _SEE_FREE,
        _SMALLER,
        Advice(
            "For slow inference from disk, pass offload_folder (offload_dir to dispatch_model), or use disk_offload",
            changes_results=False,
        ),
    ],
    "moved-offload": [
        Advice("For inference, remove the .to() or .cuda(): device_map has placed the model", changes_results=False),
        _SMALLER,
    ],
}


def _from_failure(failed: FailedAllocation) -> Reason | None:
    fix = _BY_MESSAGE.get(failed.log.event.sign.name) if failed.log else None
    # A device_map written by hand gives the same errors, whatever is free.
    return Reason(_TEXT, fix, confidence="likely") if fix else None


CAUSE = Cause(name="model-too-large", precedence=133, at_death=AtDeath.OUTSIDE, from_failure=_from_failure)
