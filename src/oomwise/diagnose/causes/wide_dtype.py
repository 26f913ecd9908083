"""Tensors are kept in a wider dtype than the computation uses."""

from __future__ import annotations

from functools import partial

from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.edits import site_of, wrap_stored
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice, Edit
from oomwise.diagnose.peak import PeakView, module_name, quote, size_of
from oomwise.diagnose.recording.holder_paths import expression_of
from oomwise.evidence.part_kinds import BEING_BUILT, DEAD
from oomwise.source.project import Place, first_of
from oomwise.source.rewrites import graphs, holders

_FEWER_BITS = "it keeps fewer digits"


def _from_peak(peak: PeakView) -> Finding | None:
    findings = filter(None, (_wider_than_bytes(peak), _in_float64(peak), _frozen_in_float32(peak)))
    return max(findings, key=lambda finding: finding.bytes or 0, default=None)


def _wider_than_bytes(peak: PeakView) -> Finding | None:
    lead = next((part for part in peak.parts if part.holds_bytes and part.holder and part.need != DEAD), None)
    if lead is None or not peak.matters(size_bytes := lead.bytes - lead.bytes * 8 // int(lead.dtype[-2:])):
        return None
    return CAUSE.finding(
        peak.where,
        f"{quote(lead.holder or '')} holds {format_size(lead.bytes)} in {lead.dtype}, whose values would fit in uint8.",
        [Advice("Store it as uint8, and convert each batch as it is used", changes_results=False)],
        bytes=size_bytes,
        holder=lead.holder,
        location=lead.location,
        confidence="likely",
        evidence=["In a sample, every value was a whole number from 0 to 255, or one divided by 255."],
    )


def _in_float64(peak: PeakView) -> Finding | None:
    parts = [part for part in peak.parts if part.float64_bytes and part.need != DEAD]
    # A model in float64 is somebody's choice.
    is_chosen = any(part.role == "parameters" and part.float64_bytes for part in peak.anatomy.parts)
    if is_chosen or not peak.matters(size_bytes := sum(part.float64_bytes for part in parts) // 2):
        return None
    lead = parts[0]
    name = quote(lead.holder) if lead.holder else f"`{module_name(lead.module)}`" if lead.module else "The job"
    location = lead.location or peak.anatomy.location
    template = "{}.astype('float32')" if lead.is_array else "{}.float()"
    rewrite = wrap_stored(lead, template)
    if lead.holder == BEING_BUILT:
        rewrite = partial(holders.wrap_stored_value, Place(location), template)
    why = "NumPy makes float64 by default, and also from float32 and a list or tuple of Python floats."
    if not lead.is_array:
        why = "One float64 operand, such as a tensor from NumPy, makes the result float64."
    return CAUSE.finding(
        peak.where,
        f"{name[0].upper()}{name[1:]} holds {format_size(2 * size_bytes)} in float64, and float32 would take half.",
        [
            Edit(
                "Convert it as it is made",
                template.format("value"),
                rewrite=rewrite,
                changes_results=True,
                reason=_FEWER_BITS,
            )
        ],
        bytes=size_bytes,
        holder=lead.holder,
        location=location,
        confidence="likely",
        evidence=[why, "If the model gets it as float32 anyway, the results stay the same."],
    )


def _frozen_in_float32(peak: PeakView) -> Finding | None:
    dtype = peak.anatomy.mixed_precision or peak.setup.mixed_precision
    parts = [part for part in peak.parts if part.is_frozen and part.dtype == "float32" and part.need is None]
    if dtype is None or not parts:
        return None
    weights_bytes, copies_bytes = size_of(parts), size_of(one for one in peak.parts if one.role == "autocast copies")
    if not peak.matters(size_bytes := weights_bytes // 2 + min(copies_bytes, weights_bytes // 2)):
        return None
    ways = [
        partial(graphs.narrow_before_moving, peak.anatomy.location, dtype),
        partial(graphs.narrow_before_optimizer, site_of(parts[0]), expression_of(parts[0].holder or ""), dtype),
    ][peak.anatomy.phase != "other" :]
    example = f"layer.to(torch.{dtype})"
    if peak.setup.can_checkpoint:
        example = f"from_pretrained(..., dtype=torch.{dtype})"
    return CAUSE.finding(
        peak.where,
        f"{format_size(weights_bytes)} of frozen weights are in float32, but autocast uses them in {dtype}.",
        [
            Edit(
                f"Keep the frozen layers in {dtype} before they go to the device, and the trained ones in float32",
                example,
                rewrite=partial(first_of, ways),
                changes_results=True,
                reason="if they also run outside autocast",
            )
        ],
        bytes=size_bytes,
        holder=parts[0].holder if parts[0].is_users else None,
        location=parts[0].location,
        confidence="likely",
        evidence=[
            f"Autocast makes a {dtype} copy of each in every forward pass.",
            "Linear and convolution layers give the same results either way. Norms and embeddings are rounded.",
        ],
    )


CAUSE = Cause(name="wide-dtype", precedence=87, from_peak=_from_peak)
