"""Builds logs in the formats that PyTorch and its launchers print, and explains them in this process."""

import io

from oomwise.diagnose.verdicts.log import explain_log
from oomwise.evidence.logs import read_log
from oomwise.evidence.sources import as_source

MIB, GIB = 2**20, 2**30
SITE = "/opt/env/lib/python3.11/site-packages"
SPLIT_ADVICE = (
    " If reserved memory is >> allocated memory try setting max_split_size_mb to avoid fragmentation."
    "  See documentation for Memory Management and PYTORCH_CUDA_ALLOC_CONF"
)


def explain(log):
    return explain_log(read_log(as_source(io.BytesIO(log if isinstance(log, bytes) else log.encode()), "the log")))


def causes(log):
    return [finding.cause for finding in explain(log).findings]


def words(finding):
    """All that a finding says."""
    return "\n".join([finding.summary, *finding.evidence, finding.fix])


def size(gib):
    """As PyTorch prints it."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (1024, "KiB")):
        if gib * GIB > unit:
            return f"{gib * GIB / unit:.2f} {name}"
    return f"{round(gib * GIB)} bytes"


def message(request=2, capacity=24, free=1, live=22, spare=0.25, clauses="", gpu=0, kind="CUDA", variable="CUDA_"):
    """PyTorch 2.2 and later. Sizes are GiB."""
    return (
        f"torch.OutOfMemoryError: {kind} out of memory. Tried to allocate {size(request)}. GPU {gpu} has a total "
        f"capacity of {size(capacity)} of which {size(free)} is free. {clauses}Of the allocated memory {size(live)} "
        f"is allocated by PyTorch, and {size(spare)} is reserved by PyTorch but unallocated. If reserved but "
        f"unallocated memory is large try setting PYTORCH_{variable}ALLOC_CONF=expandable_segments:True to avoid "
        "fragmentation.  See documentation for Memory Management\n"
    )


def old_message(request=2, capacity=24, free=1, live=14, last="22.00 GiB reserved in total by PyTorch", advice=""):
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {size(request)} (GPU 0; {size(capacity)} total capacity; "
        f"{size(live)} already allocated; {size(free)} free; {last}){advice}\n"
    )


def process(gib, pid=None):
    who = f"Process {pid}" if pid else "Including non-PyTorch memory, this process"
    return f"{who} has {size(gib)} memory in use. "


def traceback(*frames, title="Traceback"):
    """Each frame is "file:line function code"."""
    lines = [f"{title} (most recent call last):\n"]
    for frame in frames:
        place, function, code = frame.split(" ", 2)
        file, _, line = place.rpartition(":")
        lines.append(f'  File "{file}", line {line}, in {function}\n    {code}\n')
    return "".join(lines)


def steps(first, last, every=1):
    return "".join(f"step {step} | loss 2.314 | lr 3e-4\n" for step in range(first, last + 1, every))


def bar(done, total, label=""):
    return f"\r{label}{100 * done // total:3}%|███▍      | {done}/{total} [00:41<01:12,  2.41it/s]"


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def torchrun_summary(rank, code):
    return (
        f"E0412 09:15:02.120000 88 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: {code}) "
        f"local_rank: {rank % 8} (pid: 91) of binary: /opt/env/bin/python\n"
        + traceback("/opt/env/bin/torchrun:8 <module> sys.exit(main())")
        + "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \npretrain.py FAILED\n"
        f"Root Cause (first observed failure):\n[0]:\n  time      : 2031-04-12_09:15:02\n  host      : node3\n"
        f"  rank      : {rank} (local_rank: {rank % 8})\n  exitcode  : {code} (pid: 91)\n"
    )


MAIN = "/work/run/fit.py:90 <module> main()"
BACKWARD = traceback(
    MAIN,
    "/work/run/fit.py:71 main loss.backward()",
    f"{SITE}/torch/_tensor.py:581 backward torch.autograd.backward(",
)
