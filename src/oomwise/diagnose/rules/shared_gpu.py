"""`ranks-on-one-gpu`: ranks that were meant to have a device each all use the same one."""

from oomwise._base.sizes import format_size
from oomwise._base.wording import count
from oomwise.diagnose.allocation import Reading
from oomwise.diagnose.recording.process_view import ProcessView

_SMALLEST_SHARE = 0.1
_FIX = """\
# Before anything touches CUDA, and load checkpoints with map_location="cpu":
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))"""


def read_sharing(subject: ProcessView, name: str) -> Reading | None:
    """Only a UUID shows that two ranks mean one card: each may see its own as `cuda:0`."""
    device, rank = subject.device(name), subject.process.header.rank
    if device is None or device.uuid is None or device.capacity is None or rank is None:
        return None
    held_by_rank = {}
    for other in subject.peers:
        for other_name in other.accelerators:
            same, peak = other.device(other_name), other.peaks.get(other_name)
            if same and peak and same.uuid == device.uuid and other.process.header.rank not in (None, rank):
                held_by_rank[other.process.header.rank] = peak.reserved or 0
    held_bytes = sum(held_by_rank.values())
    if held_bytes < _SMALLEST_SHARE * device.capacity:
        return None
    reason = f"{count(len(held_by_rank), 'other rank')} reserved {format_size(held_bytes)} of the same GPU"
    return Reading("ranks-on-one-gpu", held_bytes, reason, _FIX)
