"""What counts as a training step and as evaluation, for `run` and `fit` alike."""

import pytest
import torch

from oomwise.probe.steps import StepCounter, is_evaluation


@pytest.mark.parametrize(
    ("events", "steps"),
    [
        ("backward a backward a", 2),
        ("backward backward backward a", 1),
        ("backward a b backward a b", 2),
        ("backward a backward b", 2),
        ("a a a", 3),
    ],
)
def test_a_step_ends_with_the_first_optimizer_after_backward(events, steps):
    counter, optimizers = StepCounter(), {"a": object(), "b": object()}

    for event in events.split():
        if event == "backward":
            counter.backward_ended(has_optimizer=True)
        else:
            counter.optimizer_started(optimizers[event])
            counter.optimizer_ended(optimizers[event])

    assert counter.count == steps


def test_without_an_optimizer_each_backward_pass_is_a_step():
    counter = StepCounter()

    assert counter.backward_ended(has_optimizer=False) and (counter.count, counter.phase_after_backward) == (1, "other")


def test_a_backward_pass_inside_a_closure_returns_to_the_optimizer():
    counter = StepCounter()
    counter.optimizer_started(object())

    assert not counter.backward_ended(has_optimizer=True) and counter.phase_after_backward == "optimizer"


def test_only_a_trainable_model_in_eval_mode_with_gradients_on_is_undecided():
    model, plain, tracked = torch.nn.Linear(1, 1), [("x", torch.ones(1))], [("x", torch.ones(1, requires_grad=True))]
    with torch.no_grad():
        assert is_evaluation(model, plain, is_trainable=True) is True
    assert is_evaluation(model, plain, is_trainable=True) is False

    model.eval()

    assert is_evaluation(model, tracked, is_trainable=False) is False
    assert is_evaluation(model, plain, is_trainable=False) is True
    assert is_evaluation(model, plain, is_trainable=True) is None
