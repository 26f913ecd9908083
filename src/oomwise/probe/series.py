"""Merges steps into blocks, so that a long run records little and still keeps every spike."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from oomwise._base.sizes import MIB
from oomwise.evidence.records import Levels, Shapes, StepBlock, Usage

_STEPS_WRITTEN_SINGLY = 100
_STEPS_PER_WIDENING = 500
_WIDEST_BLOCK = 100
_YOUNGEST_BLOCK_S = 0.2
_OLDEST_BLOCK_S = 30.0
_RECORD_RATIO = 1.02
_SPIKE_RATIO = 1.05
_SMALLEST_SPIKE_BYTES = 4 * MIB
_SMOOTHING = 0.05


@dataclass
class Step:
    """What is known so far of the step, or evaluation pass, in progress."""

    peaks: Levels = field(default_factory=dict)
    peak_phase: str | None = None
    inputs: Shapes = field(default_factory=dict)
    input_elements: int = 0
    output_bytes: int | None = None
    has_largest_input: bool = False


class Series:
    def __init__(self, write: Callable[[object], None], evaluation: bool) -> None:
        self._write = write
        self._evaluation = evaluation
        self.count = 0
        self._block: StepBlock | None = None
        self._extremes: dict[str, list[int | None]] = {}
        self._input_elements = 0
        self._flushed_at = time.monotonic()
        # For each device and gauge (allocated, reserved): the usual peak, and the highest written.
        self._usual: dict[tuple[str, int], float] = {}
        self._highest: dict[tuple[str, int], float] = {}

    def add(self, step: Step, floors: Levels, optimizer_steps: int, times: int = 1) -> None:
        """Adds a finished step, or several alike. `floors` are the levels at its end, or empty if none was read."""
        if step.has_largest_input:
            self.flush()
        self.count += 1
        block = self._block = self._block or StepBlock(self.count, self.count, 0, 0.0, {}, self._evaluation)
        self.count += times - 1
        block.last, block.step = self.count, optimizer_steps
        if step.input_elements > self._input_elements:
            self._input_elements, block.inputs, block.inputs_at = step.input_elements, step.inputs, self.count
        if step.output_bytes:
            block.output_bytes = max(block.output_bytes or 0, step.output_bytes)
        block.notable = bool(floors) and (self._fold(step, floors, block) or step.has_largest_input)
        if block.notable or (floors and self._is_full(block)):
            self.flush()

    def _is_full(self, block: StepBlock) -> bool:
        """Returns whether to write the block. Blocks widen in a long run to save disk, and on short steps, time."""
        width, age_s = self.count - block.first + 1, time.monotonic() - self._flushed_at
        if self.count <= _STEPS_WRITTEN_SINGLY or width >= _WIDEST_BLOCK or age_s > _OLDEST_BLOCK_S:
            return True
        return width >= self.count // _STEPS_PER_WIDENING and age_s >= _YOUNGEST_BLOCK_S

    def _fold(self, step: Step, floors: Levels, block: StepBlock) -> bool:
        """Merges the step's floors and peaks into the block. Returns whether a peak is the highest of the run."""
        sets_record = False
        for device, floor in floors.items():
            peak = step.peaks.get(device, floor)
            extremes = self._extremes.setdefault(device, [None, None, None, None])
            is_spike = False
            for gauge in (0, 1):
                low, high = floor[gauge], peak[gauge]
                if low is None or high is None:
                    continue
                extremes[gauge] = min(low, extremes[gauge] or low)
                if high > (extremes[2 + gauge] or 0):
                    extremes[2 + gauge], block.peak_phase = high, step.peak_phase
                key = device, gauge
                usual = self._usual.get(key, high)
                self._usual[key] = usual + _SMOOTHING * (high - usual)
                is_spike |= high > usual * _SPIKE_RATIO and high > usual + _SMALLEST_SPIKE_BYTES
                if high > self._highest.get(key, 0) * _RECORD_RATIO:
                    self._highest[key], sets_record = high, True
            if is_spike:
                block.spikes.append([self.count, device, *peak])
        return sets_record

    def flush(self) -> None:
        block, self._block = self._block, None
        if block is None:
            return
        block.time = round(time.time(), 3)
        block.memory = {device: Usage(*extremes) for device, extremes in self._extremes.items()}
        if block.first == block.last:
            block.spikes, block.inputs_at = [], None  # the block itself says both
        self._extremes, self._input_elements, self._flushed_at = {}, 0, time.monotonic()
        self._write(block)
