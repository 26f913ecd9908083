"""The parts by which a rehearsal skips ahead: a frame's loops, and counters that foretell what the job will ask."""

import operator
import pickle
import sys
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomwise.simulate.fit.loops import counters, frames


def test_each_loops_iterator_is_found_and_can_be_replaced(tmp_path):
    seen = []

    def look():
        found = frames.loops_in(sys._getframe(1))
        seen.append([site.is_for for site, _ in found])
        seen.append([operator.length_hint(frames.read(slot)) for _, slot in found if slot is not None])
        frames.replace(found[0][1], iter(()))

    for outer in range(1000):
        with open(tmp_path / "file", "w"):
            while len(seen) < 2:
                for _ in "a":
                    (lambda: outer)()  # a cell is among the variables too
                    look()

    assert seen == [[True, False, True], [999, 0]] and outer == 0


def test_a_local_variable_is_set_and_nothing_is_kept_alive():
    def job():
        step, held = 1, {1}
        frames.set_variables(sys._getframe(), {"step": 500})
        reference = weakref.ref(held)
        del held
        return step, reference()

    assert job() == (500, None)


@given(st.integers(-50, 50), st.integers(-7, 7).filter(bool), st.integers(-99, 99), st.integers(2, 30), st.data())
def test_a_counter_foretells_the_first_iteration_with_another_answer(start, slope, limit, period, data):
    compare = data.draw(st.sampled_from([operator.lt, operator.le, operator.gt, operator.ge]))
    questions = [lambda n: compare(2 * n + 1, limit), lambda n: (n + 1) % period == 0, lambda n: n - 3 == limit]
    for ask in questions:
        schedule = counters.Schedule()
        answer = ask(counters.counter(start, {schedule: slope}))

        assert answer == ask(start)
        if not answer or ask is questions[0]:
            first = next((n for n in range(1, 300) if ask(start + n * slope) != answer), None)
            assert [event.iteration for event in schedule.events.values()] == [first] * (first is not None)


@pytest.mark.parametrize("use", [lambda n: n, lambda n: n % 4, lambda n: n * 0.5, lambda n: "ab" * n, lambda n: 9 - n])
def test_a_counter_computes_and_is_saved_as_a_plain_number(use):
    saved = pickle.loads(pickle.dumps(use(counters.counter(7, {counters.Schedule(): 1}))))

    assert (saved, type(saved)) == (use(7), type(use(7)))
