"""Running every check of one role on one case, and then timing it."""

import statistics
from collections.abc import Callable
from contextlib import closing
from itertools import chain
from pathlib import Path

import torch

from parity.errors import BadInput, CannotRun
from parity.kernels.harness import timing
from parity.kernels.harness.answers import differs, rounded, widened
from parity.kernels.harness.buffers import Preparations, Slot
from parity.kernels.harness.calls import MISSED_ONCE, RETRIES, Readings, RoleCalls, passed
from parity.kernels.harness.launches import LAUNCHES
from parity.kernels.harness.library import TorchCalls
from parity.kernels.harness.loading import Kernel, RoleFailed, role_errors
from parity.kernels.harness.magnitudes import scaled_draws
from parity.kernels.harness.outputs import FaultPlanter, weakest
from parity.kernels.harness.protocol import ALLOCATIONS, CHOICE, REPEATS, SOAK
from parity.kernels.harness.soak import Soak, Spread
from parity.kernels.harness.task import Draw, KernelTask, Tensors, same_bytes, tensors_of
from parity.store.records.kernel_contract import OUT, Fault
from parity.store.records.kernel_report import CaseRun, Observation, Samples

_MIN_UNSEEN, _MAX_UNSEEN = 3, 20
SOAK_SECONDS = {"cpu": (0.0, 3.0), "cuda": (0.25, 15.0)}
"""The least and the most time for each way of launching. A fast kernel gets more launches, and a slow one fewer."""
_BRIEF_SOAK = 64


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
        self._task, self._case, self._file, self._timed = task, case, file, timed
        self._contract, self._least_launches = task.contract, launches
        self._calls = RoleCalls(task, kernel, file, preparations)
        self._scaled = scaled and case in task.contract.listed
        self._observations: dict[tuple[str, str], Observation] = {}
        self._fatal: Fault | None = None
        self._planters = {name: FaultPlanter() for name in task.contract.all_outputs}
        self._soak = Soak(self._calls.wait)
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
            self._calls.wait()
        except RuntimeError:
            return False
        return True

    @property
    def timeable(self) -> bool:
        """Whether the case can be timed. A kernel that failed a required check is not."""
        return self._calls.timed_calls is not None and self._fatal is None and self._all_passed()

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
        slot = self._calls.add_slot(first)
        self._record("first call", self._calls.first_call(slot), first)
        # After a wrong first answer every other check would only say the same again.
        if self._all_passed():
            self._plant(first)
            self._keep_for_soak(first)
            for number in range(1, timing.slots_for(slot.size) if self._timed else 2):
                self._calls.add_slot(self._task.draw(self._case, f"slot {number}"))
            self._record("new addresses", self._call_watching_torch(self._calls.slots[1]), first)
            if self._timed:
                self._calls.prepare_timing()
                self._check_draw("first call", self._calls.slots[0].draw)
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
        self._record("first call", self._calls.first_call(self._calls.add_slot(first)), first)
        if self._all_passed():
            self._keep_for_soak(first)
            for check, draw in self._task.added_draws(self._case, first):
                self._check_draw(check, draw)
                self._keep_for_soak(draw)
            self._calls.slots[0].load(first)
            self._check_further(first, min(self._least_launches, _BRIEF_SOAK), (0.0, 1.0))

    def _check_further(self, first: Draw, launches: int, seconds: tuple[float, float]) -> None:
        """Run the checks that name a cause, each only while nothing else has failed."""
        self._check_choices(self._calls.slots[0])
        if self._all_passed():
            self._record(ALLOCATIONS, self._calls.call_with_guarded_allocations(self._calls.slots[0]), first)
        # The interpreter takes long over each call, and runs one program at a time, so that nothing can race.
        is_interpreted = LAUNCHES.launched and self._task.device.type == "cpu"
        if self._all_passed() and self._scaled:
            self._check_magnitudes(first)
        if self._all_passed() and launches and not is_interpreted:
            self._check_many_launches(launches, seconds)

    def _call_watching_torch(self, slot: Slot) -> Readings:
        slot.reset()
        arguments = slot.arguments()
        calls = TorchCalls({name: arguments[name] for name in tensors_of(slot.draw.inputs)})
        with role_errors(self._file):
            with calls:
                result = self._calls.launch(slot)
            self._calls.wait()
        self._torch_products = sorted(calls.products)
        self._only_torch = not (LAUNCHES.launched or isinstance(result, Fault)) and calls.computed(result)
        return self._calls.read(slot, result, "direct")

    def _check_magnitudes(self, first: Draw) -> None:
        slot = self._calls.slots[0]
        for scaled in scaled_draws(self._task, self._case, first):
            slot.load(scaled.draw)
            outputs = self._calls.call_and_wait(slot)
            outputs = slot.stray_write() or outputs
            if isinstance(outputs, Fault):
                self._record(scaled.check, self._calls.for_each_output(outputs), first)
            else:
                self._record(scaled.check, {name: scaled.fault(name, outputs[name]) or 0.0 for name in outputs}, first)
        slot.load(first)

    def _keep_for_soak(self, draw: Draw) -> None:
        """Keep the direct call that was just made, if it was right and can be made in every way."""
        right = self._calls.right_outputs(draw)
        if (
            self._least_launches
            and len(right) == len(draw.answers)
            and (not self._timed or self._calls.fits_graph(draw))
        ):
            self._soak.spreads.append(Spread(draw, right))

    def _check_many_launches(self, launches: int, seconds: tuple[float, float]) -> None:
        """A graph packs launches most tightly, but only a direct call runs the role's Python."""
        own_draws = [slot.draw for slot in self._calls.slots]
        direct = launches // 3 if self._calls.timed_calls else launches
        with role_errors(self._file):
            self._soak.run(self._calls.slots, self._calls.call_each, direct, seconds)
            if self._calls.timed_calls:
                self._soak.run(self._calls.slots, self._calls.call_as_measured, launches - direct, seconds)
        self._record(SOAK, self._after_many_launches(), own_draws[0])
        self._soak.spreads.clear()
        for slot, draw in zip(self._calls.slots, own_draws, strict=True):
            slot.load(draw)

    def _after_many_launches(self) -> Readings:
        """Tell a role that has stopped working from one that fails now and then."""
        if self._soak.stray_write:
            return self._calls.for_each_output(self._soak.stray_write)
        slot = self._calls.slots[0]
        for spread in self._soak.spreads:
            slot.load(spread.draw)
            if passed(self._calls.call(slot), slot.draw):
                continue
            if any(passed(self._calls.call(slot), slot.draw) for _ in range(RETRIES)):
                return self._calls.for_each_output(MISSED_ONCE)
            message = f"was right at first, and after {self._soak.launches:,} launches is wrong every time"
            return self._calls.for_each_output(Fault("wears-out", f"{message}, so it changes with use"))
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

    def _check_choices(self, slot: Slot) -> None:
        """Check each configuration that an autotuner could choose. On another day or card it will choose another."""
        with closing(LAUNCHES.each_choice()) as choices:
            for held in choices:
                try:
                    readings = self._calls.call(slot)
                except RoleFailed as failure:
                    message = f"{failure.fault.message} ({CHOICE} {' and '.join(held)})"
                    raise RoleFailed(Fault(failure.fault.code, message)) from None
                if held:
                    self._record(f"{CHOICE} {' and '.join(held)}", readings, slot.draw)

    def _plant(self, draw: Draw) -> None:
        for name, output in self._calls.right_outputs(draw).items():
            self._planters[name].plant(output, draw.answers[name])

    def _check_draw(self, check: str, draw: Draw) -> None:
        """Load a draw into the first slot, and check both a direct call and the calls that are timed."""
        slot = self._calls.slots[0]
        slot.load(draw)
        ways: dict[str, Callable[[], Readings]] = {check: lambda: self._calls.call(slot)}
        # The measured way goes first: a direct call could refresh some state that it never does.
        if self._calls.timed_calls and self._calls.fits_graph(draw):
            ways = {f"{check}, as measured": self._calls.read_as_measured} | ways
        for name, call in ways.items():
            # The repeats count their own failures.
            self._record(name, call() if check == REPEATS else self._calls.confirmed(call(), call), draw)

    def _time(self) -> Samples | None:
        settings, first = self._contract.timing, self._calls.slots[0].draw
        times: list[float] = []
        checked: Tensors = {}
        readings: Readings = {}
        for _ in range(settings.warmups + settings.samples):
            micros, outputs = self._calls.sample()
            if not checked or not all(same_bytes(outputs[name], checked[name]) for name in outputs):
                checked, readings = outputs, self._calls.worst(outputs)
            self._record("timed calls", readings, first)
            times.append(round(micros, 4))
        for slot in self._calls.slots:
            if fault := slot.stray_write():
                self._record("timed calls", self._calls.for_each_output(fault), first)
        samples = times[settings.warmups :]
        unseen = self._unseen(settings.max_unseen * statistics.median(samples))
        return (
            Samples(len(self._calls.slots), times[: settings.warmups], samples, unseen) if self._all_passed() else None
        )

    def _unseen(self, allowed: float) -> list[float]:
        """Return times on inputs that the role has never seen.

        It takes more while all are too slow: a kernel that caches results stays slow, and a passing load on the GPU
        does not.
        """
        times: list[float] = []
        while len(times) < _MIN_UNSEEN or (min(times) > allowed and len(times) < _MAX_UNSEEN):
            for index, slot in enumerate(self._calls.slots):
                slot.load(self._task.draw(self._case, f"unseen {len(times)} {index}"))
            micros, outputs = self._calls.sample()
            self._record("unseen draws", self._calls.worst(outputs), self._calls.slots[0].draw)
            times.append(round(micros, 4))
        return times

    def _record(self, check: str, readings: Readings, draw: Draw) -> None:
        for name, reading in readings.items():
            observation = Observation(check, [], draw.exact, name, draw.added)
            self._observations.setdefault((check, name), observation).readings.append(reading)

    def _all_passed(self) -> bool:
        return not any(observation.fails(self._contract) for observation in self._observations.values())
