"""Notes the shapes of the model's inputs, and whether they are unusually large."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from oomwise.probe.models import KnownModule
from oomwise.probe.series import Step
from oomwise.probe.tensors import find_tensors, read, shape_of

_MOST_VALUES = 48
_MOST_INPUTS = 12
_MOST_NAMES = 256
_RECORD_RATIO = 1.1
_UNUSUAL_RATIO = 1.5
_SMOOTHING = 0.05


def call_tensors(known: KnownModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns the tensors among a call's arguments, named after the parameters of `forward`."""
    names = known.argument_names
    if len(args) == 1 and type(args[0]) is torch.Tensor and names and not kwargs:  # the usual call, made quick
        return [(names[0], args[0])]
    named = [(names[index] if index < len(names) else f"args[{index}]", value) for index, value in enumerate(args)]
    return list(find_tensors([*named, *kwargs.items()], _MOST_VALUES))


def output_tensors(output: object) -> Iterator[Any]:
    return (tensor for _, tensor in find_tensors([("", output)], _MOST_VALUES))


def tensor_bytes(tensor: Any) -> int:
    return math.prod(shape_of(tensor) or [0]) * int(read(tensor, "dtype").itemsize)


def count_tokens(tensors: list[tuple[str, Any]]) -> int | None:
    """Returns the size of the largest integer input, which for a language model is its token ids."""
    shapes = [shape_of(tensor) for _, tensor in tensors if not read(tensor, "dtype").is_floating_point]
    return max((math.prod(shape) for shape in shapes if shape), default=None)


class InputHistory:
    def __init__(self) -> None:
        self._largest: dict[str, int] = {}
        self._usual_elements = 0.0

    def add(self, step: Step, prefix: str, tensors: list[tuple[str, Any]]) -> bool:
        """Keeps the step's largest shape for each input. Returns whether one is the largest of the run."""
        sets_record = False
        for name, tensor in tensors:
            name, shape = prefix + name, shape_of(tensor)
            known = step.inputs.get(name)
            if not shape or (known is None and len(step.inputs) >= _MOST_INPUTS):
                continue
            elements = math.prod(shape)
            more = elements - (math.prod(known) if known else 0)
            if more <= 0:
                continue
            step.inputs[name] = shape
            step.input_elements += more
            if elements > self._largest.get(name, 0) * _RECORD_RATIO and len(self._largest) < _MOST_NAMES:
                self._largest[name], sets_record = elements, True
        return sets_record

    def is_unusual(self, step: Step) -> bool:
        return step.input_elements > self._usual_elements * _UNUSUAL_RATIO

    def learn(self, step: Step) -> None:
        weight = _SMOOTHING if self._usual_elements else 1
        self._usual_elements += weight * (step.input_elements - self._usual_elements)
