"""How the floor between steps is read off blocks of steps."""

import itertools

import pytest

from oomwise.diagnose.recording.levels import Trend
from oomwise.evidence.records import StepBlock, Usage

MIB = 2**20


def trend(*later_blocks, since=0):
    """A floor that rises by 1 MiB in each of 100 steps, and then blocks of (first step, last step, lowest MiB)."""
    spans = [(step, step, step) for step in range(1, 101)] + list(later_blocks)
    blocks = [
        StepBlock(first, last, last, 0.0, {"cpu": Usage(floor and floor * MIB, None, None, None)})
        for first, last, floor in spans
    ]
    return Trend(blocks, "cpu", reserved=False, since=since)


def test_a_wide_last_block_is_no_plateau():
    assert trend((101, 117, 100), (118, 120, None)).levelled_at() is None


def test_a_floor_that_stays_down_over_several_blocks_has_levelled_off():
    assert trend((101, 117, 100), (118, 135, 100)).levelled_at() in (99, 100, 117)


@pytest.mark.parametrize("since", [0, 1, 17])
def test_a_steady_rise_is_no_plateau_wherever_its_blocks_end(since):
    for cut, next_cut in itertools.combinations(range(101, 120), 2):
        blocks = (101, cut, 101), (cut + 1, next_cut, cut + 1), (next_cut + 1, 120, next_cut + 1)
        assert trend(*blocks, since=since).levelled_at() is None
