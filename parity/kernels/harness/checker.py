"""Running every check of one role on one case, and then timing it."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import Path

import torch

from parity.errors import BadInput, CannotRun
from parity.kernels.harness import timing
from parity.kernels.harness.allocations import GuardedAllocations
from parity.kernels.harness.answers import differs, rounded, widened
from parity.kernels.harness.buffers import Slot, poison
from parity.kernels.harness.launches import LAUNCHES
from parity.kernels.harness.loading import Kernel, RoleFailed, role_errors
from parity.kernels.harness.outputs import read, returned
from parity.kernels.harness.planting import FaultPlanter, weakest
from parity.kernels.harness.protocol import ALLOCATIONS, CHOICE, REPEATS
from parity.kernels.harness.task import Draw, KernelTask, Tensors, same_bytes, scalars_of
from parity.schema.kernel_contract import OUT, Fault, Reading
from parity.schema.kernel_report import CaseRun, Observation, Samples

Readings = dict[str, Reading]
"""The reading of each output after one call."""

_MIN_UNSEEN, _MAX_UNSEEN = 3, 20


class CaseChecker:
    def __init__(self, task: KernelTask, case: str, kernel: Kernel, file: Path, *, timed: bool) -> None:
        self._task, self._case, self._kernel, self._file, self._timed = task, case, kernel, file, timed
        self._contract = task.contract
        self._observations: dict[tuple[str, str], Observation] = {}
        self._slots: list[Slot] = []
        self._results: list[Tensors] = []
        """Where the measured calls leave their outputs: a role may return tensors of its own."""
        self._timed_calls: Callable[[], None] | None = None
        self._fatal: Fault | None = None
        self._last: dict[tuple[str, str], tuple[Draw, torch.Tensor]] = {}
        """The last right answer for each way of calling and each output."""
        self._planters = {name: FaultPlanter() for name in task.contract.all_outputs}

    def check(self, repeat: int) -> CaseRun:
        LAUNCHES.forget()
        return self._run_step(lambda: self._check(repeat))

    @property
    def timeable(self) -> bool:
        """Whether the case can be timed. A kernel that failed a required check is not."""
        return self._timed_calls is not None and self._fatal is None and self._all_passed()

    def time(self) -> CaseRun:
        return self._run_step(self._time)

    def _run_step(self, step: Callable[[], Samples | None]) -> CaseRun:
        time = None
        try:
            time = step()
        except RoleFailed as failure:
            if failure.stub and not self._observations:
                raise
            self._fatal = failure.fault
        except (CannotRun, torch.OutOfMemoryError):
            # A failure that was already seen stands, whatever could not run after it.
            if self._all_passed():
                raise
        observations, outputs = list(self._observations.values()), weakest(self._planters)
        missed = [each.added for each in observations if each.added and each.misses(self._contract)]
        return CaseRun(
            observations,
            time,
            self._fatal,
            planted={fault: self._planters[name].caught[fault] for fault, name in outputs.items()},
            weakest=outputs if len(self._planters) > 1 else {},
            causes={name: cause for name in missed if (cause := self._task.causes[name])},
            tuned=LAUNCHES.tuned,
            ignored_options=sorted(LAUNCHES.ignored_options),
            false_assumptions=sorted(LAUNCHES.false_assumptions),
        )

    def _check(self, repeat: int) -> None:
        first = self._first_draw()
        self._slots = [slot := Slot(first)]
        self._record("first call", self._first_call(slot), first)
        # After a wrong first answer every other check would only say the same again.
        if self._all_passed():
            self._plant(first)
            count = timing.slots_for(slot.size) if self._timed else 2
            self._slots += [Slot(self._task.draw(self._case, f"slot {n}")) for n in range(1, count)]
            self._record("new addresses", self._call(self._slots[1]), first)
            if self._timed:
                self._prepare_timing()
            for check, draw in self._task.changes(self._case, first):
                self._check_draw(check, draw)
                self._plant(draw)
                # Going back each time makes "only this operand changed" true of the call before, too.
                self._check_draw("inputs restored", first)
            self._check_choices(slot)
            if LAUNCHES.launched and self._all_passed():
                self._record(ALLOCATIONS, self._call_with_guarded_allocations(slot), first)
        for number in range(repeat):
            self._check_draw(REPEATS, self._task.draw(self._case, f"repeat {number}"))
        slot.load(first)

    def _first_draw(self) -> Draw:
        draw = self._task.draw(self._case, "first")
        for name, answer in draw.answers.items():
            if not answer.select(answer.expected).any():
                idle = "an output of zeros" if name == OUT else f"for '{name}', zeros"
            elif (
                answer.before is not None
                and not differs(rounded(answer.expected, answer.dtype), widened(answer.before)).any()
            ):
                idle = f"leaving '{name}' as it is"
            else:
                continue
            raise BadInput(f"the task is broken: {idle} would pass the gate on case {self._case}.")
        return draw

    def _first_call(self, slot: Slot) -> Readings:
        readings = self._call(slot)
        if LAUNCHES.tuned and not _passed(readings, slot.draw) and _passed(self._call(slot), slot.draw):
            message = (
                "is wrong on the call in which its autotuner tries each configuration, and right on the next. "
                "Name what the kernel updates in the autotuner's restore_value or reset_to_zero"
            )
            return self._for_each_output(Fault("autotuning", message))
        return readings

    def _check_choices(self, slot: Slot) -> None:
        """Check each configuration that an autotuner could choose. On another day or card it will choose another."""
        with closing(LAUNCHES.each_choice()) as choices:
            for held in choices:
                try:
                    readings = self._call(slot)
                except RoleFailed as failure:
                    message = f"{failure.fault.message} ({CHOICE} {' and '.join(held)})"
                    raise RoleFailed(Fault(failure.fault.code, message)) from None
                if held:
                    self._record(f"{CHOICE} {' and '.join(held)}", readings, slot.draw)

    def _call_with_guarded_allocations(self, slot: Slot) -> Readings:
        slot.reset()
        allocations = GuardedAllocations(self._task.device)
        readings = self._read(slot, self._call_and_wait(slot, allocations), "direct")
        if fault := allocations.stray_write():
            return self._for_each_output(fault)
        if not _passed(readings, slot.draw) and _passed(self._call(slot), slot.draw):
            message = "is wrong if torch.empty gives it NaN, so it reads or returns memory that it has not written"
            return self._for_each_output(Fault("uninitialized", message))
        return readings

    def _plant(self, draw: Draw) -> None:
        """Plant faults in each right output of the direct call that was just made, unless its check is advisory."""
        for name, planter in self._planters.items():
            answered, output = self._last["direct", name]
            if answered is draw and not self._contract.is_advisory(draw.added):
                planter.plant(output, draw.answers[name])

    def _check_draw(self, check: str, draw: Draw) -> None:
        """Load a draw into the first slot, and check both a direct call and the calls that are timed."""
        (slot := self._slots[0]).load(draw)
        # The measured way goes first: a direct call could refresh some state that it never does. A graph keeps the
        # scalars that it was captured with, which are those of every other slot.
        if self._timed_calls and scalars_of(draw.inputs) == scalars_of(self._slots[1].draw.inputs):
            outputs = {name: stacked[0] for name, stacked in self._sample()[1].items()}
            self._record(f"{check}, as measured", self._read(slot, outputs, "measured"), draw)
        self._record(check, self._call(slot), draw)

    def _call(self, slot: Slot) -> Readings:
        slot.reset()
        outputs = self._call_and_wait(slot)
        readings = self._read(slot, outputs, "direct")
        if not isinstance(outputs, Fault) and any(_may_hold_marker(readings, slot, name) for name in self._task.filled):
            with suppress(CannotRun):
                if self._is_right_after_zeroing(slot, outputs):
                    return self._for_each_output(Fault("reads-output", "is right only if the output was zeroed first"))
        return readings

    def _is_right_after_zeroing(self, slot: Slot, outputs: Tensors) -> bool:
        slot.reset()
        self._zero(slot)
        if isinstance(again := self._call_and_wait(slot), Fault):
            return False
        # A gate that forgives a few elements would also pass one that merely stays zero.
        pairs = ((widened(outputs[name]), widened(again[name])) for name in self._task.filled)
        if not any(new[~old.isfinite() if old.is_floating_point() else old != new].any() for old, new in pairs):
            return False
        return _passed({name: read(again[name], answer) for name, answer in slot.draw.answers.items()}, slot.draw)

    def _zero(self, slot: Slot) -> None:
        for name in self._task.filled:
            slot.outputs[name].zero_()

    def _call_and_wait(self, slot: Slot, mode: AbstractContextManager[object] | None = None) -> Tensors | Fault:
        with role_errors(self._file):
            with mode or nullcontext():
                result = self._launch(slot)
            if self._task.device.type == "cuda":
                torch.cuda.synchronize()
            # Copies, in case the role hands back the same tensors of its own every time.
            return result if isinstance(result, Fault) else {name: one.detach().clone() for name, one in result.items()}

    def _launch(self, slot: Slot) -> Tensors | Fault:
        if self._contract.reset_output:
            self._zero(slot)
        arguments = slot.arguments()
        return returned(self._kernel(**arguments), self._task.filled, slot.outputs, arguments)

    def _read(self, slot: Slot, outputs: Tensors | Fault, way: str) -> Readings:
        if fault := slot.stray_write():
            return self._for_each_output(fault)
        if isinstance(outputs, Fault):
            return self._for_each_output(outputs)
        readings = {}
        for name, answer in slot.draw.answers.items():
            readings[name], last = read(outputs[name], answer), self._last.get((way, name))
            if answer.gate.passes(readings[name]):
                if slot is self._slots[0]:
                    self._last[way, name] = slot.draw, outputs[name]
            elif last and last[0] is not slot.draw and same_bytes(outputs[name], last[1]):
                readings[name] = Fault("stale", "gave its earlier answer for inputs that have changed")
        return readings

    def _prepare_timing(self) -> None:
        def calls() -> None:
            self._results = []
            for slot in self._slots:
                if isinstance(result := self._launch(slot), Fault):
                    raise RoleFailed(result)
                self._results.append(result)

        for slot in self._slots:
            slot.reset()
        with role_errors(self._file):
            calls()
        with role_errors(self._file, "not-capturable"):
            self._timed_calls = timing.captured(calls) if self._contract.timing.method == "graph" else calls
        self._check_draw("first call", self._slots[0].draw)

    def _sample(self) -> tuple[float, Tensors]:
        """Return the microseconds for one call, and each output of all slots as it was when the clock stopped."""
        assert self._timed_calls
        with role_errors(self._file), torch.no_grad():
            for slot, result in zip(self._slots, self._results, strict=True):
                slot.reset()
                for name in self._task.filled:
                    poison(result[name])
            elapsed = timing.timed(self._timed_calls)
            # Copied on the timed stream before any wait, so that work left running on another one is missed.
            outputs = {name: torch.stack([result[name] for result in self._results]) for name in self._planters}
            return elapsed() / len(self._slots), outputs

    def _time(self) -> Samples | None:
        settings, first = self._contract.timing, self._slots[0].draw
        times: list[float] = []
        checked: Tensors = {}
        readings: Readings = {}
        for _ in range(settings.warmups + settings.samples):
            micros, outputs = self._sample()
            if not checked or not all(same_bytes(outputs[name], checked[name]) for name in outputs):
                checked, readings = outputs, self._worst(outputs)
            self._record("timed calls", readings, first)
            times.append(round(micros, 4))
        for slot in self._slots:
            if fault := slot.stray_write():
                self._record("timed calls", self._for_each_output(fault), first)
        samples = times[settings.warmups :]
        unseen = self._unseen(settings.max_unseen * statistics.median(samples))
        return Samples(len(self._slots), times[: settings.warmups], samples, unseen) if self._all_passed() else None

    def _unseen(self, allowed: float) -> list[float]:
        """Return times on inputs that the role has never seen.

        It takes more while all are too slow: a kernel that caches results stays slow, and a passing load on the GPU
        does not.
        """
        times: list[float] = []
        while len(times) < _MIN_UNSEEN or (min(times) > allowed and len(times) < _MAX_UNSEEN):
            for index, slot in enumerate(self._slots):
                slot.load(self._task.draw(self._case, f"unseen {len(times)} {index}"))
            micros, outputs = self._sample()
            self._record("unseen draws", self._worst(outputs), self._slots[0].draw)
            times.append(round(micros, 4))
        return times

    def _worst(self, outputs: Tensors) -> Readings:
        return {
            name: max(
                (read(output, slot.draw.answers[name]) for slot, output in zip(self._slots, stacked, strict=True)),
                key=lambda reading: float("inf") if isinstance(reading, Fault) else reading,
            )
            for name, stacked in outputs.items()
        }

    def _for_each_output(self, fault: Fault) -> Readings:
        return dict.fromkeys(self._contract.all_outputs, fault)

    def _record(self, check: str, readings: Readings, draw: Draw) -> None:
        for name, reading in readings.items():
            observation = Observation(check, [], draw.exact, name, draw.added)
            self._observations.setdefault((check, name), observation).readings.append(reading)

    def _all_passed(self) -> bool:
        return not any(observation.fails(self._contract) for observation in self._observations.values())


def _may_hold_marker(readings: Readings, slot: Slot, name: str) -> bool:
    """Return whether an output is wrong in a way that adding to the marker would explain."""
    reading, answer = readings[name], slot.draw.answers[name]
    if isinstance(reading, Fault):
        return reading.code in ("non-finite", "unwritten")
    return not answer.dtype.is_floating_point and not answer.gate.passes(reading)


def _passed(readings: Readings, draw: Draw) -> bool:
    return all(draw.answers[name].gate.passes(reading) for name, reading in readings.items())
