"""Turns the events of one process into records. Its public methods are the events that the hooks report."""

import enum
import io
import multiprocessing
import os
import time
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from oomwise._base.devices import HOST
from oomwise._base.oom_messages import oom_behind
from oomwise._base.sizes import MIB
from oomwise._torch import private_api
from oomwise.evidence import records
from oomwise.evidence.figures import Figures
from oomwise.evidence.records import Failure, HolderSearch, Levels
from oomwise.evidence.writer import RecordWriter, node_name
from oomwise.probe import accelerators, checkpoints, failures, inputs, models, ranks
from oomwise.probe.attributes import type_name
from oomwise.probe.grad_passes import GradPasses
from oomwise.probe.holders.roots import running_frames
from oomwise.probe.host_memory import tightest_rlimit_bytes
from oomwise.probe.meter import Meter
from oomwise.probe.ratchet import Ratchet
from oomwise.probe.statements import call_arguments
from oomwise.probe.surveyor import Surveyor
from oomwise.probe.tensors import read
from oomwise.probe.throttle import Throttle
from oomwise.probe.timeline import Timeline
from oomwise.probe.user_frames import calling_user_frame, user_location

_STEP_RISE_BYTES = 2 * MIB
_EVALUATION_RISE_BYTES = 12 * MIB
_TRIALS_ALWAYS_SEARCHED = 4
_MODEL_PHASES = ("forward", "backward", "evaluation")
# Past this many backward passes, the optimizer must be stepping where its hooks do not run.
_LONGEST_ACCUMULATION = 1024


class Forward(enum.IntEnum):
    NOT_A_MODEL = 0
    TRAINING = 1
    EVALUATION = 2


class Tracker:
    def __init__(self, folder: str, launch_id: str, trace: bool) -> None:
        self._writer = RecordWriter(folder, launch_id, "process")
        self._write = write = self._writer.write
        now, version = round(time.time(), 3), str(torch.__version__)
        self._rank = ranks.own_rank()
        identity = node_name(), os.getpid(), version, self._rank, ranks.node_rank()
        write(records.Process(records.FORMAT, launch_id, now, *identity))
        self._trace = trace
        self._steps = 0
        self._meter = Meter(write)
        self._models = models.Models()
        self._surveyor = Surveyor(write, self._meter, self._models)
        self._checkpoints = checkpoints.Checkpoints(write, self._models, self._surveyor)
        self._timeline = Timeline(write, self._meter, self._checkpoints.note_peaks)
        self._grad_passes = GradPasses(write)
        self._snapshots = failures.Snapshots(self._writer.stem)
        self._throttles = {kind: Throttle() for kind in ("model", "trial", "workers", "failure", "rescue")}
        self._step_ratchet, self._evaluation_ratchet = Ratchet(_STEP_RISE_BYTES), Ratchet(_EVALUATION_RISE_BYTES)
        self._step_inputs, self._pass_inputs = inputs.InputHistory(), inputs.InputHistory()
        self._lead_module: models.KnownModule | None = None
        self._passes_in_a_row = 0
        self._backward_passes = 0
        self._stepped: set[int] = set()
        self._stepping: str | None = None
        self._optimizer_is_unseen = False
        self._trials = 0
        self._trial_began_at = 0
        self._has_new_optimizer = False
        self._datasets: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._dataset_is_shared = False
        self._last_failure: tuple[object, ...] = ()
        self._rescues, self._is_rescuing = 0, False
        self._unwritten_rescue: records.Rescue | None = None

    def forward_started(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Forward:
        if torch.compiler.is_compiling() or private_api.is_jit_tracing():  # its tensors are not real
            return Forward.NOT_A_MODEL
        known = self._models.identify(module)
        if not known.has_parameters:  # a loss or a transform
            return Forward.NOT_A_MODEL
        tensors = inputs.call_tensors(known, args, kwargs)
        evaluating = self._is_evaluation(module, known, tensors)
        if self._has_new_optimizer and self._steps > self._trial_began_at:
            self.trial_started()
        self._has_new_optimizer, known.last_step = False, self._steps
        if not known.announced:
            self._announce(module, known)
        if evaluating:
            self._meter.plan_step()
            self._timeline.enter("evaluation")
        elif self._timeline.phase != "forward":
            self._timeline.enter("forward")
        self._note_inputs(known, tensors)
        if self._checkpoints.followed:
            self._checkpoints.review(self._steps, after_step=False)
        self._passes_in_a_row = self._passes_in_a_row + 1 if evaluating else 0
        # A single pass may be a teacher's, in the middle of a step.
        if self._passes_in_a_row > 1:
            self._search_if_grown(self._evaluation_ratchet, "evaluation", [tensor for _, tensor in tensors])
        return Forward.EVALUATION if evaluating else Forward.TRAINING

    def _is_evaluation(self, module: torch.nn.Module, known: models.KnownModule, tensors: list[Any]) -> bool:
        if not torch.is_grad_enabled():
            return True
        if getattr(module, "training", True) or any(read(tensor, "requires_grad") for _, tensor in tensors):
            return False
        if not known.is_trainable:
            return True
        index = self._timeline.passes.count + 1 + (self._timeline.evaluation_pass is not None)
        return self._grad_passes.looks_like_evaluation(known.type, self._steps, index)

    def _announce(self, module: torch.nn.Module, known: models.KnownModule) -> None:
        known.announced = True
        self._note_rank()
        if self._throttles["model"].allows():
            model = models.describe(module, self._steps, user_location())
            self._write(model)
            for device in model.parameter_bytes:
                self._meter.note_device(device)

    def _note_rank(self) -> None:
        """Without a launcher's variables, the rank is known only once the process has joined its group."""
        rank = ranks.own_rank()
        if rank is not None and rank != self._rank:
            self._rank = rank
            self._write(records.Rank(rank))

    def _note_inputs(self, known: models.KnownModule, tensors: list[tuple[str, Any]]) -> None:
        timeline = self._timeline
        evaluating = timeline.evaluation_pass is not None
        step = timeline.evaluation_pass or timeline.step
        history, series = (self._pass_inputs, timeline.passes) if evaluating else (self._step_inputs, timeline.steps)
        if not evaluating and self._lead_module is None:
            self._lead_module = known
        prefix = "" if known is self._lead_module or evaluating else f"{known.type}: "
        if history.add(step, prefix, tensors):
            step.stands_alone = True
            batch = records.Batch(self._steps, series.count + 1, step.inputs, evaluating, inputs.count_tokens(tensors))
            batch.location = user_location()
            if caller := calling_user_frame():
                arguments = call_arguments(caller, known.argument_names)
                batch.arguments = {prefix + name: variable for name, variable in arguments.items()}
            self._write(batch)
        if step.stands_alone or history.is_unusual(step):
            self._meter.insist()
        if evaluating:
            history.learn(step)

    def evaluation_pass_ended(self, output: object) -> None:
        if self._timeline.evaluation_pass is not None:
            tensors = list(inputs.output_tensors(output))
            self._timeline.evaluation_pass.output_bytes = sum(map(inputs.tensor_bytes, tensors))
            self._grad_passes.follow(tensors)
            self._timeline.read()

    def backward_started(self, losses: object) -> None:
        self._timeline.enter("backward")
        self._passes_in_a_row = 0
        if self._steps == self._trial_began_at and not self._backward_passes and self._surveyor.can_search():
            self._surveyor.measure_activations(self._steps, inputs.output_tensors(losses))

    def backward_ended(self) -> None:
        self._backward_passes += 1
        self._optimizer_is_unseen |= self._backward_passes >= _LONGEST_ACCUMULATION
        if self._optimizer_is_unseen or not self._models.any_optimizer:
            self._close_step()
        else:
            if self._meter.thorough:
                self._timeline.read()
                self._grad_passes.settle()
            # Lightning runs forward and backward inside `optimizer.step(closure)`.
            self._timeline.set_phase("optimizer" if self._stepping else "other", self._stepping)

    def optimizer_made(self, optimizer: object) -> None:
        self._models.use_optimizer(optimizer, self._steps + 1)
        self._has_new_optimizer = True

    def offloading_started(self, owner: object, list_tensors: models.RoleLister) -> None:
        self._models.use_offloader(owner, list_tensors)

    def optimizer_resumed(self, optimizer: object) -> None:
        self._models.use_optimizer(optimizer, self._steps + 1)
        self._timeline.read()
        self._checkpoints.note_optimizer_resumed()

    def optimizer_started(self, optimizer: object) -> None:
        self._stepping = type_name(type(optimizer))
        self._timeline.enter("optimizer", self._stepping)

    def optimizer_ended(self, optimizer: object) -> None:
        """Optimizers that share one backward pass, or that wrap each other, make one step."""
        is_new_step = self._backward_passes or not self._stepped or (self._stepping and id(optimizer) in self._stepped)
        self._stepping, self._optimizer_is_unseen = None, False
        self._models.use_optimizer(optimizer, self._steps + bool(is_new_step))
        if is_new_step:
            self._stepped.clear()
            self._close_step()
        else:
            self._timeline.enter("other")
        self._stepped.add(id(optimizer))

    def _close_step(self) -> None:
        self._step_inputs.learn(self._timeline.step)
        is_read = self._timeline.close_step()
        self._steps += 1
        self._backward_passes, self._lead_module, self._passes_in_a_row = 0, None, 0
        if self._checkpoints.followed:
            self._checkpoints.review(self._steps, after_step=True)
        if is_read:
            self._grad_passes.settle()
            is_due = self._steps == 1 or self._step_ratchet.has_fallen(self._timeline.levels)
            self._search_if_grown(self._step_ratchet, "step", always=is_due)
        self._meter.plan_step()

    def _search_if_grown(self, ratchet: Ratchet, trigger: str, held: Iterable[Any] = (), always: bool = False) -> None:
        if (always or ratchet.is_passed(self._timeline.levels)) and self._surveyor.can_search():
            self._surveyor.take_census(self._census(trigger), held)
            ratchet.advance(self._timeline.read(rescan=True))

    def _census(self, trigger: str) -> HolderSearch:
        return HolderSearch(self._steps, self._timeline.passes.count, trigger, self._timeline.read(rescan=True))

    def trial_started(self) -> None:
        """A framework says so, or the job has made a new optimizer after training with another."""
        self._trials = max(self._trials, int(self._steps > 0)) + 1
        self._trial_began_at = self._steps
        self._timeline.enter("trial")
        self._timeline.follow_in_detail()
        self._models.retire_before(self._steps)
        if self._throttles["trial"].allows():
            self._write(records.TrialStart(self._trials, self._steps, user_location()))
        if self._trials > 1:
            self._search_if_grown(self._step_ratchet, "trial", always=self._trials <= _TRIALS_ALWAYS_SEARCHED)

    def steps_planned(self, steps_left: int) -> None:
        if self._throttles["trial"].allows():
            self._write(records.PlannedSteps(self._steps + steps_left))

    def load_started(self, source: object) -> bool:
        """Returns whether the load is followed. Datasets load small files by the million."""
        file = checkpoints.sniff(source)
        if file.is_too_small:
            return False
        self._note_rank()
        self._timeline.enter("load")
        self._timeline.follow_in_detail()
        self._checkpoints.begin(self._steps, self._timeline.read(rescan=file.is_checkpoint), file)
        return True

    def load_ended(self, result: object) -> None:
        """The phase goes on until the next one starts, since copying into the model is part of loading."""
        levels, peaks = self._meter.read(rescan=True)
        self._checkpoints.finish(result, levels)
        self._timeline.charge(peaks)

    def save_started(self, target: object) -> bool:
        """Returns whether the save is followed. Pickling a tensor saves it to a buffer."""
        if type(target) is io.BytesIO:
            return False
        self._timeline.enter("save")
        return True

    def save_ended(self) -> None:
        self._timeline.enter("other")

    def dataset_shared(self) -> None:
        """The workers that start next do not read the dataset's lists."""
        self._dataset_is_shared = True

    def workers_started(self, loader: Any, iterator: object) -> None:
        pids, is_shared, self._dataset_is_shared = private_api.worker_pids(iterator), self._dataset_is_shared, False
        if not pids or not self._throttles["workers"].allows():
            return
        self._timeline.read()
        method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        workers = records.Workers(round(time.time(), 3), self._steps, 0, pids, method == "fork")
        workers.inherited, workers.location = self._meter.host.anonymous_bytes, user_location()
        known = self._datasets.get(id(loader.dataset))
        if known is None or known[0]() is None:
            known = self._datasets[id(loader.dataset)] = weakref.ref(loader), len(self._datasets) + 1
            is_searched = not is_shared and self._surveyor.can_search()
            workers.holders = self._surveyor.dataset_holders(loader.dataset) if is_searched else []
        workers.loader = known[1]
        self._write(workers)

    def device_exhausted(self, device: str, requested: int | None, allowed: int, free: int | None) -> None:
        """The allocator calls this before it raises, while every holder is still in place."""
        self._fail(Failure(self._steps, device, requested=requested, allowed=allowed, free=free), None)

    def error_raised(self, error: BaseException, is_fatal: bool = False, figures: Figures | None = None) -> bool:
        """Returns whether the error is a failed allocation."""
        self._stepping = None
        oom = oom_behind(error)
        if oom is not None:
            allowed = tightest_rlimit_bytes() if oom.device == HOST else None
            failure = Failure(self._steps, self._device_of(oom.device), requested=oom.requested_bytes, allowed=allowed)
            if figures is not None:
                failure.free, failure.allocated, failure.reserved = figures.free, figures.allocated, figures.reserved
            self._fail(failure, error, is_fatal)
        return oom is not None

    def _device_of(self, name: str | None) -> str:
        """An error may name only the kind of device, or none. Then it is the fullest accelerator that it can be."""
        levels = self._timeline.read()
        candidates = (device for device in levels if (device.startswith(f"{name}:") if name else device != HOST))
        return max(candidates, key=lambda device: levels[device].reserved or 0, default=name or "cuda")

    def _fail(self, failure: Failure, error: BaseException | None, is_fatal: bool = False) -> None:
        # One failure reaches us from the allocator, from each hook that it passes, and at exit.
        identity = (self._steps, self._timeline.passes.count, failure.device)
        is_repeat = error is not None and identity == self._last_failure
        if is_repeat or self._is_rescuing or not (self._throttles["failure"].allows() or is_fatal):
            return
        self._last_failure = identity
        self._note_rank()
        failure.time = round(time.time(), 3)  # the first of several ranks to fail may be the slowest to write
        census, frames = self._census("failure"), failures.unwound_frames(error) if error else []
        failure.phase = self._timeline.phase
        failure.location = census.location = user_location(reversed([*running_frames(), *frames]))
        if failure.allocated is None:
            failure.allocated, failure.reserved = census.memory.get(failure.device, (None, None))
        failure.snapshot = self._snapshots.save(failure.device.partition(":")[0])
        self._timeline.steps.flush()
        self._write(failure)
        self._surveyor.take_census(census, unwound=frames, is_mid_step=failure.phase in _MODEL_PHASES)

    def cell_failed(self, error: BaseException, figures: Figures) -> None:
        """The cell may have run before the recording began. Then only the error's figures tell how things stood."""
        self.error_raised(error, True, figures)
        self._write(records.FailedCell(self._steps))
        self._last_failure = ()
        self._timeline.enter("other")

    def inventory_wanted(self) -> None:
        levels = self._timeline.read(rescan=True)
        self._timeline.steps.flush()
        self._surveyor.take_inventory(records.NotebookInventory(self._steps, levels))

    def gauges_wanted(self, readings: list[tuple[int, Levels, Levels]]) -> None:
        readings.append((self._steps, self._timeline.read(), self._timeline.take_recent_peaks()))

    def models_wanted(self, models: list[torch.nn.Module]) -> None:
        models += self._models.called()

    def rescue_started(self) -> None:
        """The failures that a rescue meets on its way say nothing new about the job."""
        self._is_rescuing = True

    def rescue_ended(self) -> None:
        self._is_rescuing = False

    def rescued(self, rescue: records.Rescue) -> None:
        self._rescues += 1
        rescue.step, rescue.number, self._unwritten_rescue = self._steps, self._rescues, rescue
        if self._throttles["rescue"].allows():
            self._write(rescue)
            self._unwritten_rescue = None

    def closing(self, error: BaseException | None) -> None:
        out_of_memory = error is not None and self.error_raised(error, is_fatal=True)
        if self._unwritten_rescue is not None:  # its number is the total
            self._write(self._unwritten_rescue)
        self._grad_passes.settle()
        self._timeline.close()
        self._checkpoints.review(self._steps, after_step=False)
        if self._trace:
            for kind in accelerators.built_backends():
                self._snapshots.save(kind, always=True)
        name = type_name(type(error)) if error else None
        self._write(records.ProcessExit(self._steps, self._timeline.levels, self._timeline.peaks, name, out_of_memory))
        self._writer.close()
