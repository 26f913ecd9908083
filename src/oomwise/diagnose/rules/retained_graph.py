"""`retained-graph`: tensors that are kept from step to step still point at their autograd graphs."""

import dataclasses
from collections.abc import Iterator

from oomwise._base.devices import HOST
from oomwise._base.sizes import format_size
from oomwise._base.wording import as_expression
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.growth import Growth
from oomwise.diagnose.rewrites import container_of, place_of, with_stored_value
from oomwise.diagnose.rules.leak import is_serious
from oomwise.diagnose.rules.unheld_growth import unpinning
from oomwise.evidence.records import Holder

# The heap also grows by itself in the first steps.
_WARM_UP_STEPS = 3
_PINNED_RATIO = 1.5


def diagnose(growth: Growth, all_growths: list[Growth]) -> Iterator[Result]:
    holder = growth.holder
    if len(growth.rises) < 2:
        return
    own_bytes = growth.total_bytes
    others = [other for other in all_growths if other is not growth and other.is_accumulating]
    on_each_device = [dataclasses.replace(growth, device=device) for device in growth.subject.devices]
    worst = max(on_each_device, key=lambda one: _unclaimed_rise(one, others))
    size_bytes = max(own_bytes, _unclaimed_rise(worst, others))
    if size_bytes > own_bytes:
        growth = worst
    if not is_serious(growth, size_bytes):
        yield (
            f"`{holder.path}` keeps tensors with their autograd graphs ({format_size(size_bytes)} so far); "
            "store `.item()` or `.detach()` instead."
        )
        return
    ticks = max(1, (growth.levelled_at or growth.own_trend.end) - growth.began)
    rate = growth.bytes_per_tick if size_bytes == own_bytes else size_bytes / ticks
    evidence = [f"By {growth.unit} {growth.last_seen:,} it led to about {holder.graph_nodes:,} autograd nodes."]
    if growth.device == HOST and size_bytes > _PINNED_RATIO * own_bytes:
        evidence.append(
            f"The graphs hold {format_size(own_bytes)} themselves. Resident memory rose by far more, "
            "because their small blocks pin freed ones in malloc's heap."
        )
    is_open_ended = growth.levelled_at is None and not growth.was_released and holder.max_length is None
    forecast = growth.forecast(rate) if is_open_ended else None
    if forecast and growth.subject.death is None:
        evidence.append(f"{forecast.text}.")
    fix = detaching_fix(holder)
    keeps_tensors = holder.length is not None and ".item()" not in fix
    yield Finding(
        cause="retained-graph",
        where=growth.subject.where(growth.device),
        bytes=size_bytes,
        holder=holder.path,
        location=growth.location,
        step=growth.rises[0].after.step or None,
        summary=f"`{holder.path}` keeps the autograd graph of each {growth.unit} alive: {format_size(size_bytes)}.",
        evidence=evidence,
        fix=fix + unpinning(growth) if keeps_tensors else fix,
        forecast=forecast,
    )


def _unclaimed_rise(growth: Growth, others: list[Growth]) -> int:
    """The floor's rise that no other holder explains, if it went on past the first half of the graphs."""
    trend = growth.trend(reserved=growth.device == HOST)
    start = growth.began + _WARM_UP_STEPS
    stop = growth.levelled_at or trend.end
    rise = trend.rise(start)
    if trend.rise((start + stop) // 2) < rise / 8:
        return 0
    return rise - sum(other.total_bytes for other in others if other.device == growth.device)


def detaching_fix(holder: Holder) -> str:
    is_number = holder.graph_roots == "scalars" and not (holder.site and holder.site.stacked)
    if holder.graph_roots == "nested":
        template = "torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, {})"
    else:
        template = "{}.item()" if is_number else "{}.detach()"
    statement = with_stored_value(holder, template.format)
    if statement:
        return f"# Replace {place_of(holder)} with:\n{statement}"
    name = container_of(holder) or as_expression(holder.path).removesuffix("[*]")
    if holder.type == "Tensor":
        return f"# At the end of each step, cut it off from the steps before:\n{name} = {name}.detach()"
    return f"# Where a value goes into {name}, store this instead:\n{template.format('value')}"
