"""Running every check of one role on one case, and then timing it."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from itertools import chain
from pathlib import Path

import torch

from parity.errors import BadInput, CannotRun
from parity.kernels.harness import timing
from parity.kernels.harness.answers import differs, rounded, widened
from parity.kernels.harness.buffers import GuardedAllocations, Preparations, Slot, poison
from parity.kernels.harness.launches import LAUNCHES
from parity.kernels.harness.library import TorchCalls
from parity.kernels.harness.loading import Kernel, RoleFailed, role_errors
from parity.kernels.harness.magnitudes import scaled_draws
from parity.kernels.harness.outputs import FaultPlanter, read, returned, weakest
from parity.kernels.harness.protocol import ALLOCATIONS, CHOICE, REPEATS, SOAK
from parity.kernels.harness.soak import RACING, Soak, Spread
from parity.kernels.harness.task import Draw, KernelTask, Tensors, same_bytes, scalars_of, tensors_of
from parity.schema.kernel_contract import OUT, Fault, Reading
from parity.schema.kernel_report import CaseRun, Observation, Samples

Readings = dict[str, Reading]
"""The reading of each output after one call."""

_MIN_UNSEEN, _MAX_UNSEEN = 3, 20
SOAK_SECONDS = {"cpu": (0.0, 3.0), "cuda": (0.25, 15.0)}
"""The least and the most time for each way of launching. A fast kernel gets more launches, and a slow one fewer."""
_BRIEF_SOAK = 64
_RETRIES = 4
_MISSED_ONCE = Fault("race", f"{RACING}: it missed the gate, and then met it")


class CaseChecker:
    def __init__(
        self,
        task: KernelTask,
        case: str,
        kernel: Kernel,
        file: Path,
        *,
        timed: bool,
        launches: int = 0,
        scaled: bool = True,
        preparations: Preparations | None = None,
    ) -> None:
        self._task, self._case, self._kernel, self._file, self._timed = task, case, kernel, file, timed
        self._contract, self._least_launches, self._preparations = task.contract, launches, preparations
        self._scaled = scaled and case in task.contract.listed
        self._observations: dict[tuple[str, str], Observation] = {}
        self._slots: list[Slot] = []
        self._results: list[Tensors] = []
        """Where the measured calls leave their outputs: a role may return tensors of its own."""
        self._timed_calls: Callable[[], None] | None = None
        self._fatal: Fault | None = None
        self._last: dict[tuple[str, str], tuple[Draw, torch.Tensor]] = {}
        """The last right answer for each way of calling and each output."""
        self._planters = {name: FaultPlanter() for name in task.contract.all_outputs}
        self._soak = Soak(self._wait)
        self._torch_products: list[str] = []
        self._only_torch = False

    def check(self, repeat: int) -> CaseRun:
        LAUNCHES.forget()
        return self._run_step(lambda: self._check(repeat))

    def check_values(self) -> CaseRun:
        """Check a case that is there for its shape. The role, or the task, may refuse one that is not promised."""
        LAUNCHES.forget()
        try:
            run = self._run_step(self._check_values)
        except BadInput as error:
            if self._contract.is_promised(self._case) or not self._all_passed():
                raise
            return CaseRun([], refused=str(error))
        may_refuse = not (self._contract.is_promised(self._case) or run.observations)
        if may_refuse and run.fatal and self._device_works():
            return CaseRun([], refused=run.fatal.message)
        return run

    def _device_works(self) -> bool:
        try:
            self._wait()
        except RuntimeError:
            return False
        return True

    @property
    def timeable(self) -> bool:
        """Whether the case can be timed. A kernel that failed a required check is not."""
        return self._timed_calls is not None and self._fatal is None and self._all_passed()

    def time(self) -> CaseRun:
        return self._run_step(self._time)

    def _run_step(self, step: Callable[[], Samples | None]) -> CaseRun:
        samples = None
        try:
            samples = step()
        except RoleFailed as failure:
            if failure.stub and not self._observations and self._case in self._contract.listed:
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
            samples,
            self._fatal,
            planted={fault: self._planters[name].caught[fault] for fault, name in outputs.items()},
            weakest=outputs if len(self._planters) > 1 else {},
            causes={name: cause for name in missed if (cause := self._task.causes[name])},
            tuned=LAUNCHES.tuned,
            ignored_options=sorted(LAUNCHES.ignored_options),
            false_assumptions=sorted(LAUNCHES.false_assumptions),
            launches=self._soak.launches,
            torch_products=self._torch_products,
            only_torch=self._only_torch,
        )

    def _check(self, repeat: int) -> None:
        first = self._first_draw()
        slot = self._add_slot(first)
        self._record("first call", self._first_call(slot), first)
        # After a wrong first answer every other check would only say the same again.
        if self._all_passed():
            self._plant(first)
            self._keep_for_soak(first)
            for number in range(1, timing.slots_for(slot.size) if self._timed else 2):
                self._add_slot(self._task.draw(self._case, f"slot {number}"))
            self._record("new addresses", self._call_watching_torch(self._slots[1]), first)
            if self._timed:
                self._prepare_timing()
            for check, draw in chain(self._task.changes(self._case, first), self._task.added_draws(self._case, first)):
                self._check_draw(check, draw)
                self._plant(draw)
                if draw.added or check == "new values":
                    self._keep_for_soak(draw)
                # Going back each time makes "only this operand changed" true of the call before, too.
                self._check_draw("inputs restored", first)
            self._check_further(first, self._least_launches, SOAK_SECONDS[self._task.device.type])
        for number in range(repeat):
            self._check_draw(REPEATS, self._task.draw(self._case, f"repeat {number}"))
        slot.load(first)

    def _check_values(self) -> None:
        first = self._task.draw(self._case, "first")
        self._record("first call", self._first_call(self._add_slot(first)), first)
        if self._all_passed():
            self._keep_for_soak(first)
            for check, draw in self._task.added_draws(self._case, first):
                self._check_draw(check, draw)
                self._keep_for_soak(draw)
            self._slots[0].load(first)
            self._check_further(first, min(self._least_launches, _BRIEF_SOAK), (0.0, 1.0))

    def _check_further(self, first: Draw, launches: int, seconds: tuple[float, float]) -> None:
        """Run the checks that name a cause, each only while nothing else has failed."""
        self._check_choices(self._slots[0])
        if self._all_passed():
            self._record(ALLOCATIONS, self._call_with_guarded_allocations(self._slots[0]), first)
        # The interpreter takes long over each call, and runs one program at a time, so that nothing can race.
        is_interpreted = LAUNCHES.launched and self._task.device.type == "cpu"
        if self._all_passed() and self._scaled:
            self._check_magnitudes(first)
        if self._all_passed() and launches and not is_interpreted:
            self._check_many_launches(launches, seconds)

    def _add_slot(self, draw: Draw) -> Slot:
        self._slots.append(Slot(draw, self._preparations))
        return self._slots[-1]

    def _call_watching_torch(self, slot: Slot) -> Readings:
        slot.reset()
        arguments = slot.arguments()
        calls = TorchCalls({name: arguments[name] for name in tensors_of(slot.draw.inputs)})
        with role_errors(self._file):
            with calls:
                result = self._launch(slot)
            self._wait()
        self._torch_products = sorted(calls.products)
        self._only_torch = not (LAUNCHES.launched or isinstance(result, Fault)) and calls.computed(result)
        return self._read(slot, result, "direct")

    def _check_magnitudes(self, first: Draw) -> None:
        slot = self._slots[0]
        for scaled in scaled_draws(self._task, self._case, first):
            slot.load(scaled.draw)
            outputs = self._call_and_wait(slot)
            outputs = slot.stray_write() or outputs
            if isinstance(outputs, Fault):
                self._record(scaled.check, self._for_each_output(outputs), first)
            else:
                self._record(scaled.check, {name: scaled.fault(name, outputs[name]) or 0.0 for name in outputs}, first)
        slot.load(first)

    def _keep_for_soak(self, draw: Draw) -> None:
        """Keep the direct call that was just made, if it was right and can be made in every way."""
        right = self._right_outputs(draw)
        if self._least_launches and len(right) == len(draw.answers) and (not self._timed or self._fits_graph(draw)):
            self._soak.spreads.append(Spread(draw, right))

    def _check_many_launches(self, launches: int, seconds: tuple[float, float]) -> None:
        """A graph packs launches most tightly, but only a direct call runs the role's Python."""
        own_draws = [slot.draw for slot in self._slots]
        direct = launches // 3 if self._timed_calls else launches
        with role_errors(self._file):
            self._soak.run(self._slots, self._call_each, direct, seconds)
            if self._timed_calls:
                self._soak.run(self._slots, self._call_as_measured, launches - direct, seconds)
        self._record(SOAK, self._after_many_launches(), own_draws[0])
        self._soak.spreads.clear()
        for slot, draw in zip(self._slots, own_draws, strict=True):
            slot.load(draw)

    def _after_many_launches(self) -> Readings:
        """Tell a role that has stopped working from one that fails now and then."""
        if self._soak.stray_write:
            return self._for_each_output(self._soak.stray_write)
        slot = self._slots[0]
        for spread in self._soak.spreads:
            slot.load(spread.draw)
            if _passed(self._call(slot), slot.draw):
                continue
            if any(_passed(self._call(slot), slot.draw) for _ in range(_RETRIES)):
                return self._for_each_output(_MISSED_ONCE)
            message = f"was right at first, and after {self._soak.launches:,} launches is wrong every time"
            return self._for_each_output(Fault("wears-out", f"{message}, so it changes with use"))
        return {name: self._soak.race(name) or 0.0 for name in self._contract.all_outputs}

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
        return readings if LAUNCHES.tuned else self._confirmed(readings, lambda: self._call(slot))

    def _confirmed(self, readings: Readings, call: Callable[[], Readings]) -> Readings:
        """Return wrong values as a race if the same call is right when it is made again."""
        draw = self._slots[0].draw
        codes = {reading.code for reading in readings.values() if isinstance(reading, Fault)}
        if _passed(readings, draw) or codes - {"non-finite", "unwritten", "zeros"}:
            return readings
        with suppress(CannotRun):  # The failure stands without its cause.
            if any(_passed(call(), draw) for _ in range(_RETRIES)):
                return self._for_each_output(_MISSED_ONCE)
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

    def _right_outputs(self, draw: Draw) -> Tensors:
        """Return the right outputs of the direct call that was just made, unless its check is advisory."""
        last = {name: found for (way, name), found in self._last.items() if way == "direct"}
        right = {name: output for name, (answered, output) in last.items() if answered is draw}
        return {} if self._contract.is_advisory(draw.added) else right

    def _plant(self, draw: Draw) -> None:
        for name, output in self._right_outputs(draw).items():
            self._planters[name].plant(output, draw.answers[name])

    def _fits_graph(self, draw: Draw) -> bool:
        """A graph keeps the scalars that it was captured with, which are those of every other slot."""
        return scalars_of(draw.inputs) == scalars_of(self._slots[-1].draw.inputs)

    def _check_draw(self, check: str, draw: Draw) -> None:
        """Load a draw into the first slot, and check both a direct call and the calls that are timed."""
        slot = self._slots[0]
        slot.load(draw)
        ways: dict[str, Callable[[], Readings]] = {check: lambda: self._call(slot)}
        # The measured way goes first: a direct call could refresh some state that it never does.
        if self._timed_calls and self._fits_graph(draw):
            ways = {f"{check}, as measured": self._read_as_measured} | ways
        for name, call in ways.items():
            # The repeats count their own failures.
            self._record(name, call() if check == REPEATS else self._confirmed(call(), call), draw)

    def _read_as_measured(self) -> Readings:
        outputs = {name: stacked[0] for name, stacked in self._sample()[1].items()}
        return self._read(self._slots[0], outputs, "measured")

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
        if not _is_right(again, slot.draw):
            return False
        slot.reset()
        return not _is_right(self._call_and_wait(slot), slot.draw)

    def _zero(self, slot: Slot) -> None:
        for name in self._task.filled:
            slot.outputs[name].zero_()

    def _call_and_wait(self, slot: Slot, mode: AbstractContextManager[object] | None = None) -> Tensors | Fault:
        with role_errors(self._file):
            with mode or nullcontext():
                result = self._launch(slot)
            self._wait()
            # Copies, in case the role hands back the same tensors of its own every time.
            return result if isinstance(result, Fault) else {name: one.detach().clone() for name, one in result.items()}

    def _wait(self) -> None:
        if self._task.device.type == "cuda":
            torch.cuda.synchronize()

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

    def _launch_or_fail(self, slot: Slot) -> Tensors:
        result = self._launch(slot)
        if isinstance(result, Fault):
            raise RoleFailed(result)
        return result

    def _call_each(self) -> Iterator[Tensors]:
        for slot in self._slots:
            slot.reset()
            yield self._launch_or_fail(slot)

    def _prepare_timing(self) -> None:
        def calls() -> None:
            self._results = [self._launch_or_fail(slot) for slot in self._slots]

        for slot in self._slots:
            slot.reset()
        with role_errors(self._file):
            calls()
        with role_errors(self._file, "not-capturable"):
            self._timed_calls = timing.captured(calls) if self._contract.timing.method == "graph" else calls
        self._check_draw("first call", self._slots[0].draw)

    def _reset_results(self) -> None:
        for slot, result in zip(self._slots, self._results, strict=True):
            slot.reset()
            for name in self._task.filled:
                if result[name].data_ptr() != slot.outputs[name].data_ptr():
                    poison(result[name])

    def _call_as_measured(self) -> list[Tensors]:
        assert self._timed_calls
        with torch.no_grad():
            self._reset_results()
            self._timed_calls()
        return self._results

    def _sample(self) -> tuple[float, Tensors]:
        """Return the microseconds for one call, and each output of all slots as it was when the clock stopped."""
        assert self._timed_calls
        with role_errors(self._file), torch.no_grad():
            self._reset_results()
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


def _is_right(outputs: Tensors | Fault, draw: Draw) -> bool:
    if isinstance(outputs, Fault):
        return False
    return _passed({name: read(outputs[name], answer) for name, answer in draw.answers.items()}, draw)


def _passed(readings: Readings, draw: Draw) -> bool:
    return all(draw.answers[name].gate.passes(reading) for name, reading in readings.items())
