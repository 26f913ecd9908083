"""Reads the header of a safetensors file. The library itself maps the whole file, and keeps the pages that it read."""

import io
import json
import math

import torch

from oomwise.cures.checkpoints.stored import Store, damaged

_LENGTH_BYTES = 8
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}


def is_safetensors(file: io.FileIO) -> bool:
    file.seek(0)
    head = file.read(_LENGTH_BYTES + 1)
    return head[_LENGTH_BYTES:] == b"{" and int.from_bytes(head[:_LENGTH_BYTES], "little") < file.seek(0, io.SEEK_END)


def outline(store: Store, file: io.FileIO) -> dict[str, torch.Tensor]:
    file.seek(0)
    header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    tensors = {}
    try:
        for name, entry in json.loads(file.read(header_bytes)).items():
            if name != "__metadata__":
                dtype, (start, end) = getattr(torch, _DTYPES[entry["dtype"]]), entry["data_offsets"]
                if start < 0 or end - start != math.prod(entry["shape"]) * dtype.itemsize:
                    raise ValueError(f"the size of {name}")
                tensors[name] = torch.empty(entry["shape"], dtype=dtype, device="meta")
                store.note(tensors[name].untyped_storage(), file, _LENGTH_BYTES + header_bytes + start)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise damaged(file.name, f"its header cannot be read: {str(error)[:80]}") from error
    return tensors
