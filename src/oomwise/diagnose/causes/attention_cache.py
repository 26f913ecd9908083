"""Generation's cache of keys and values, which grows with the batch, the beams and the length."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from oomwise._base.sizes import format_size
from oomwise._base.wording import count
from oomwise.diagnose import policy, remedies
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.fixes import Advice, Edit
from oomwise.diagnose.peak import PeakView, size_of
from oomwise.evidence.part_kinds import ATTENTION_CACHE
from oomwise.source.rewrites import calls

if TYPE_CHECKING:
    from oomwise.diagnose.recording.growth import Growth
    from oomwise.diagnose.recording.process_view import ProcessView

# Rows, heads, positions and the width of a head.
_CACHE_DIMENSIONS = 4


def _from_recording(view: ProcessView, growths: list[Growth]) -> Iterator[Result]:
    for device in view.devices:
        size_bytes = max((one.roles.get(device, {}).get(ATTENTION_CACHE, 0) for one in view.searches), default=0)
        if size_bytes >= policy.SMALLEST_FINDING_BYTES and not view.died_on(device):
            yield f"Generation's attention cache reached at least {format_size(size_bytes)}. It grows with each token."


def _from_peak(peak: PeakView) -> Finding | None:
    parts = [part for part in peak.parts if part.role == ATTENTION_CACHE]
    size_bytes = size_of(parts) + peak.requested_bytes * bool(parts)
    if not peak.matters(size_bytes):
        return None
    if not peak.anatomy.is_generating:
        rewrite = partial(calls.set_model_keywords, peak.anatomy.location, {"use_cache": False})
        return CAUSE.finding(
            peak.where,
            f"The model fills an attention cache of over {format_size(size_bytes)}, and is not generating.",
            [
                Edit(
                    "Turn it off in the model's call or its config",
                    "use_cache=False",
                    rewrite=rewrite,
                    changes_results=False,
                )
            ],
            bytes=size_bytes,
            location=peak.anatomy.location,
            confidence="likely",
            evidence=["Such a cache is read only by a later call that is given it, as in `generate()`."],
        )
    shape, setup = parts[0].shape, peak.setup
    beams = setup.value("generation_num_beams") or 1
    evidence = []
    if len(shape) == _CACHE_DIMENSIONS:
        rows = f"{shape[0] // beams:,} inputs × {beams} beams" if beams > 1 else f"{shape[0]:,} rows (inputs × beams)"
        evidence.append(f"It has keys and values in each layer for {rows}, of up to {count(shape[2], 'token')}.")
    fewer = (
        f"generation_num_beams={beams // 2}" if beams > 1 else "model.generate(..., num_beams=1, max_new_tokens=...)"
    )
    return CAUSE.finding(
        peak.where,
        f"The attention cache of `generate()` takes over {format_size(size_bytes)}.",
        [
            *remedies.smaller_evaluation(setup),
            Advice("Or use fewer beams, or a shorter limit on the length", fewer, changes_results=True),
        ],
        bytes=size_bytes,
        location=peak.anatomy.location,
        evidence=evidence,
    )


CAUSE = Cause(name="attention-cache", precedence=91, from_recording=_from_recording, from_peak=_from_peak)
