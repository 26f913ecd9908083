"""`leak`: a holder that keeps growing."""

from collections.abc import Iterator

from oomwise._base.sizes import KIB, MIB, format_size
from oomwise._base.wording import as_expression, count
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.growth import Growth
from oomwise.diagnose.recording.process_view import SMALLEST_WASTE_BYTES
from oomwise.diagnose.rewrites import container_of, is_mapping, letting_go, place_of, with_stored_value
from oomwise.evidence.records import PlannedSteps

_SLOWEST_LEAK_BYTES = 8 * KIB
_SMALLEST_SLOW_LEAK_BYTES = 8 * MIB
_SHORTEST_SLOW_LEAK_STEPS = 200
_SMALLEST_REMARK_BYTES = 16 * MIB
_RISES_WITHOUT_ITEMS = 5
_EXCEPTIONS_AS_TEXT = {
    "exception": "repr({})",
    "holds exception": "torch.utils._pytree.tree_map_only(BaseException, repr, {})",
}
_CACHE_TYPE = "_lru_cache_wrapper"


def is_serious(growth: Growth, size_bytes: int) -> bool:
    """Large already, or so steady that the run's length is all that keeps it small."""
    subject, steps = growth.subject, max(1, growth.own_trend.end - growth.began)
    if size_bytes >= SMALLEST_WASTE_BYTES or subject.matters(growth.device, size_bytes):
        return True
    if size_bytes < _SMALLEST_SLOW_LEAK_BYTES or len(growth.rises) < 3 or growth.levelled_at is not None:
        return False
    plan = subject.process.last(PlannedSteps)
    if plan is not None:
        return size_bytes / steps * (plan.last_step - growth.began) >= SMALLEST_WASTE_BYTES
    return steps >= _SHORTEST_SLOW_LEAK_STEPS and size_bytes / steps >= _SLOWEST_LEAK_BYTES


def diagnose(growth: Growth) -> Iterator[Result]:
    subject, holder, size_bytes = growth.subject, growth.holder, growth.total_bytes
    if len(growth.rises) < (2 if growth.is_accumulating else _RISES_WITHOUT_ITEMS):
        return
    # Whatever the holder's size did, it is no leak unless the floor rose with it and stayed up.
    if not growth.is_accumulating and (holder.site or growth.own_trend.lasting_rise() < growth.measured_bytes / 2):
        return
    grew = f"`{holder.path}` grew by {format_size(size_bytes)}"
    was_fatal = subject.died_on(growth.device) is not None and subject.matters(growth.device, size_bytes)
    bound = _bound(growth)
    if not was_fatal and not _spans_steps(growth):
        bound = bound or ", all of it between two steps"
    if not was_fatal and (bound or not is_serious(growth, size_bytes)):
        if size_bytes >= _SMALLEST_REMARK_BYTES:
            yield f"{grew}{bound or ', too little so far to tell a leak from a warm-up'}."
        return
    rate, forecast = growth.bytes_per_tick, growth.forecast(growth.bytes_per_tick)
    items = f" and held {count(holder.length, 'item')}" if holder.length else ""
    evidence = [
        f"It grew at each of {len(growth.rises)} looks{items} by {growth.unit} {growth.last_seen:,}.",
        f"It{bound.removeprefix(', and')}, but the memory ran out first." if bound else _outlook(growth),
    ]
    if not was_fatal:
        evidence.append(f"{forecast.text}.")
    yield Finding(
        cause="leak",
        where=subject.where(growth.device),
        bytes=size_bytes,
        holder=holder.path,
        location=growth.location,
        step=growth.rises[0].after.step or None,
        confidence="measured" if growth.is_accumulating and (was_fatal or holder.site) else "likely",
        summary=f"{grew}, {format_size(rate)} a {growth.unit}.",
        evidence=evidence,
        fix=_fix(growth),
        forecast=forecast,
    )


def _spans_steps(growth: Growth) -> bool:
    """An agent fills its buffer before it learns. Only a job that ends with no step was pure inference."""
    if not growth.subject.steps:
        return not growth.subject.launch.running
    return len({rise.after.step for rise in growth.rises if rise.after.step > 1}) >= 2


def _bound(growth: Growth) -> str | None:
    """Why the growth will stop, or may, as the end of a sentence."""
    holder = growth.holder
    if holder.max_length is not None and holder.length:
        full_bytes = holder.bytes[growth.device] * holder.max_length / holder.length
        room = growth.subject.room(growth.device)
        fits = room is None or full_bytes - growth.total_bytes < room[1]
        return f", and is bounded at {count(holder.max_length, 'item')} ({format_size(full_bytes)})" if fits else None
    if growth.was_released:
        return ", and is emptied from time to time"
    if growth.levelled_at is not None:
        return f", and levelled off near {growth.unit} {growth.levelled_at:,}"
    if holder.site and holder.site.trimmed:
        return ", and may yet level off: the code also trims it or tests its length. A longer run would tell"
    if holder.in_dataset:
        return ", and may yet level off: a dataset's cache is full after one epoch. A longer run would tell"
    return None


def _outlook(growth: Growth) -> str:
    if growth.holder.max_length is not None:
        return f"Its bound of {count(growth.holder.max_length, 'item')} is more than will fit."
    if growth.holder.site:
        return "It has not levelled off, and no line that names it removes items."
    return "It has not levelled off so far; nothing shows whether it would."


def _fix(growth: Growth) -> str:
    holder = growth.holder
    name, place = container_of(holder) or as_expression(holder.path), place_of(holder)
    if holder.type == _CACHE_TYPE:
        return f"# Bound the cache of {name}:\n@functools.lru_cache(maxsize=8)"
    if holder.path.endswith("_hooks"):
        return (
            "# Each hook is kept until it is removed. Register it once, or keep its handle:\n"
            "handle = module.register_forward_hook(hook)\nhandle.remove()  # after the forward pass"
        )
    as_text = _EXCEPTIONS_AS_TEXT.get(holder.item_kind or "")
    if as_text and (statement := with_stored_value(holder, as_text.format)):
        return f"# An exception's traceback holds every variable of its frames. Replace {place} with:\n{statement}"
    advice = f"# Store less (a number, or a file on disk), or keep only the latest. After {place}:"
    if holder.type == "list":
        return f"{advice}\ndel {name}[:-1]"
    if is_mapping(holder):
        return f"{advice}\nwhile len({name}) > 1: del {name}[next(iter({name}))]"
    if holder.type == "deque":
        return f"{advice}\nwhile len({name}) > 1: {name}.popleft()"
    if holder.type in ("Tensor", "ndarray"):
        return f"{advice}\n{name} = {name}[-1:]"
    return f"# Empty it once its contents have been used:\n{letting_go(holder, name)}"
