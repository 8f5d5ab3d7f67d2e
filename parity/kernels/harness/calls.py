"""The ways of calling one role on one case: directly, and as it is timed. Each gives a reading of every output."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch

from parity.errors import CannotRun
from parity.kernels.harness import timing
from parity.kernels.harness.answers import widened
from parity.kernels.harness.buffers import GuardedAllocations, Preparations, Slot, poison
from parity.kernels.harness.launches import LAUNCHES
from parity.kernels.harness.loading import Kernel, RoleFailed, role_errors
from parity.kernels.harness.outputs import read, returned
from parity.kernels.harness.soak import RACING
from parity.kernels.harness.task import Draw, KernelTask, Tensors, same_bytes, scalars_of
from parity.store.records.kernel_contract import Fault, Reading

Readings = dict[str, Reading]
"""The reading of each output after one call."""

RETRIES = 4
MISSED_ONCE = Fault("race", f"{RACING}: it missed the gate, and then met it")


class RoleCalls:
    def __init__(self, task: KernelTask, kernel: Kernel, file: Path, preparations: Preparations | None) -> None:
        self._task, self._contract = task, task.contract
        self._kernel, self._file, self._preparations = kernel, file, preparations
        self.slots: list[Slot] = []
        self.timed_calls: Callable[[], None] | None = None
        """Calls the role on every slot in the way that is timed, once `prepare_timing` has run."""
        self._results: list[Tensors] = []
        """Where the measured calls leave their outputs: a role may return tensors of its own."""
        self._last: dict[tuple[str, str], tuple[Draw, torch.Tensor]] = {}
        """The last right answer for each way of calling and each output."""

    def add_slot(self, draw: Draw) -> Slot:
        self.slots.append(Slot(draw, self._preparations))
        return self.slots[-1]

    def first_call(self, slot: Slot) -> Readings:
        readings = self.call(slot)
        if LAUNCHES.tuned and not passed(readings, slot.draw) and passed(self.call(slot), slot.draw):
            message = (
                "is wrong on the call in which its autotuner tries each configuration, and right on the next. "
                "Name what the kernel updates in the autotuner's restore_value or reset_to_zero"
            )
            return self.for_each_output(Fault("autotuning", message))
        return readings if LAUNCHES.tuned else self.confirmed(readings, lambda: self.call(slot))

    def confirmed(self, readings: Readings, call: Callable[[], Readings]) -> Readings:
        """Return wrong values as a race if the same call is right when it is made again."""
        draw = self.slots[0].draw
        codes = {reading.code for reading in readings.values() if isinstance(reading, Fault)}
        if passed(readings, draw) or codes - {"non-finite", "unwritten", "zeros"}:
            return readings
        with suppress(CannotRun):  # The failure stands without its cause.
            if any(passed(call(), draw) for _ in range(RETRIES)):
                return self.for_each_output(MISSED_ONCE)
        return readings

    def call(self, slot: Slot) -> Readings:
        slot.reset()
        outputs = self.call_and_wait(slot)
        readings = self.read(slot, outputs, "direct")
        if not isinstance(outputs, Fault) and any(_may_hold_marker(readings, slot, name) for name in self._task.filled):
            with suppress(CannotRun):
                if self._is_right_after_zeroing(slot, outputs):
                    return self.for_each_output(Fault("reads-output", "is right only if the output was zeroed first"))
        return readings

    def _is_right_after_zeroing(self, slot: Slot, outputs: Tensors) -> bool:
        slot.reset()
        self._zero(slot)
        again = self.call_and_wait(slot)
        if isinstance(again, Fault):
            return False
        # A gate that forgives a few elements would also pass one that merely stays zero.
        pairs = ((widened(outputs[name]), widened(again[name])) for name in self._task.filled)
        if not any(new[~old.isfinite() if old.is_floating_point() else old != new].any() for old, new in pairs):
            return False
        if not _is_right(again, slot.draw):
            return False
        slot.reset()
        return not _is_right(self.call_and_wait(slot), slot.draw)

    def _zero(self, slot: Slot) -> None:
        for name in self._task.filled:
            slot.outputs[name].zero_()

    def call_and_wait(self, slot: Slot, mode: AbstractContextManager[object] | None = None) -> Tensors | Fault:
        with role_errors(self._file):
            with mode or nullcontext():
                result = self.launch(slot)
            self.wait()
            # Copies, in case the role hands back the same tensors of its own every time.
            return result if isinstance(result, Fault) else {name: one.detach().clone() for name, one in result.items()}

    def call_with_guarded_allocations(self, slot: Slot) -> Readings:
        slot.reset()
        allocations = GuardedAllocations(self._task.device)
        readings = self.read(slot, self.call_and_wait(slot, allocations), "direct")
        if fault := allocations.stray_write():
            return self.for_each_output(fault)
        if not passed(readings, slot.draw) and passed(self.call(slot), slot.draw):
            message = "is wrong if torch.empty gives it NaN, so it reads or returns memory that it has not written"
            return self.for_each_output(Fault("uninitialized", message))
        return readings

    def call_each(self) -> Iterator[Tensors]:
        for slot in self.slots:
            slot.reset()
            yield self._launch_or_fail(slot)

    def wait(self) -> None:
        if self._task.device.type == "cuda":
            torch.cuda.synchronize()

    def launch(self, slot: Slot) -> Tensors | Fault:
        if self._contract.reset_output:
            self._zero(slot)
        arguments = slot.arguments()
        return returned(self._kernel(**arguments), self._task.filled, slot.outputs, arguments)

    def _launch_or_fail(self, slot: Slot) -> Tensors:
        result = self.launch(slot)
        if isinstance(result, Fault):
            raise RoleFailed(result)
        return result

    def read(self, slot: Slot, outputs: Tensors | Fault, way: str) -> Readings:
        if fault := slot.stray_write():
            return self.for_each_output(fault)
        if isinstance(outputs, Fault):
            return self.for_each_output(outputs)
        readings = {}
        for name, answer in slot.draw.answers.items():
            readings[name], last = read(outputs[name], answer), self._last.get((way, name))
            if answer.gate.passes(readings[name]):
                if slot is self.slots[0]:
                    self._last[way, name] = slot.draw, outputs[name]
            elif last and last[0] is not slot.draw and same_bytes(outputs[name], last[1]):
                readings[name] = Fault("stale", "gave its earlier answer for inputs that have changed")
        return readings

    def fits_graph(self, draw: Draw) -> bool:
        """A graph keeps the scalars that it was captured with, which are those of every other slot."""
        return scalars_of(draw.inputs) == scalars_of(self.slots[-1].draw.inputs)

    def right_outputs(self, draw: Draw) -> Tensors:
        """Return the right outputs of the direct call that was just made, unless its check is advisory."""
        last = {name: found for (way, name), found in self._last.items() if way == "direct"}
        right = {name: output for name, (answered, output) in last.items() if answered is draw}
        return {} if self._contract.is_advisory(draw.added) else right

    def prepare_timing(self) -> None:
        def calls() -> None:
            self._results = [self._launch_or_fail(slot) for slot in self.slots]

        for slot in self.slots:
            slot.reset()
        with role_errors(self._file):
            calls()
        with role_errors(self._file, "not-capturable"):
            self.timed_calls = timing.captured(calls) if self._contract.timing.method == "graph" else calls

    def _reset_results(self) -> None:
        for slot, result in zip(self.slots, self._results, strict=True):
            slot.reset()
            for name in self._task.filled:
                if result[name].data_ptr() != slot.outputs[name].data_ptr():
                    poison(result[name])

    def call_as_measured(self) -> list[Tensors]:
        assert self.timed_calls
        with torch.no_grad():
            self._reset_results()
            self.timed_calls()
        return self._results

    def read_as_measured(self) -> Readings:
        outputs = {name: stacked[0] for name, stacked in self.sample()[1].items()}
        return self.read(self.slots[0], outputs, "measured")

    def sample(self) -> tuple[float, Tensors]:
        """Return the microseconds for one call, and each output of all slots as it was when the clock stopped."""
        assert self.timed_calls
        with role_errors(self._file), torch.no_grad():
            self._reset_results()
            elapsed = timing.timed(self.timed_calls)
            # Copied on the timed stream before any wait, so that work left running on another one is missed.
            outputs = {
                name: torch.stack([result[name] for result in self._results]) for name in self._contract.all_outputs
            }
            return elapsed() / len(self.slots), outputs

    def worst(self, outputs: Tensors) -> Readings:
        return {
            name: max(
                (read(output, slot.draw.answers[name]) for slot, output in zip(self.slots, stacked, strict=True)),
                key=lambda reading: float("inf") if isinstance(reading, Fault) else reading,
            )
            for name, stacked in outputs.items()
        }

    def for_each_output(self, fault: Fault) -> Readings:
        return dict.fromkeys(self._contract.all_outputs, fault)


def _may_hold_marker(readings: Readings, slot: Slot, name: str) -> bool:
    """Return whether an output is wrong in a way that adding to the marker would explain."""
    reading, answer = readings[name], slot.draw.answers[name]
    if isinstance(reading, Fault):
        return reading.code in ("non-finite", "unwritten")
    return not answer.dtype.is_floating_point and not answer.gate.passes(reading)


def _is_right(outputs: Tensors | Fault, draw: Draw) -> bool:
    if isinstance(outputs, Fault):
        return False
    return passed({name: read(outputs[name], answer) for name, answer in draw.answers.items()}, draw)


def passed(readings: Readings, draw: Draw) -> bool:
    return all(draw.answers[name].gate.passes(reading) for name, reading in readings.items())
