"""Finds the moments at which a protected run would have died."""

from collections.abc import Iterator

from oomwise._base.wording import count
from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.evidence.records import Failure, HolderSearch, Rescue


def moments_of_failure(subject: ProcessView) -> Iterator[tuple[ProcessView, Rescue]]:
    """The process as it was at its first and at its last rescued OOM. The cause may have changed between them."""
    records = subject.process.in_order
    moments: list[tuple[int, Rescue]] = []
    failure: Failure | None = None
    end = 0
    for index, record in enumerate(records):
        if isinstance(record, Failure) and (failure is None or failure.step != record.step):
            failure, end = record, index + 1
        elif isinstance(record, HolderSearch) and index == end:
            end += 1
        elif isinstance(record, Rescue):
            if failure is not None and failure.step == record.step and record.failures:
                moments.append((end, record))
            failure = None
    for end, rescue in moments[:1] + moments[1:][-1:]:
        yield ProcessView(subject.launch, subject.process.first(end), dies_at_last_failure=True), rescue


def describe(rescue: Rescue) -> str:
    ways = [f"splitting it into {count(rescue.parts, 'part')}"] * (rescue.parts > 1)
    ways += ["recomputing its activations"] * bool(rescue.windows)
    return f"oomwise rescued the batch by {' and '.join(ways) or 'running it again'}, and the run went on."
