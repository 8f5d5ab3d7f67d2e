"""Running every check of one role on one case, and then timing it."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from parity.errors import BadInput, CannotRun
from parity.kernels.harness import timing
from parity.kernels.harness.buffers import Slot, poison
from parity.kernels.harness.loading import Kernel, RoleFailed, role_errors
from parity.kernels.harness.outputs import malformed, read
from parity.kernels.harness.planting import FaultPlanter
from parity.kernels.harness.protocol import REPEATS
from parity.kernels.harness.task import Draw, KernelTask, same_bytes
from parity.schema.kernel import CaseRun, Fault, Observation, Reading, Samples

_MIN_UNSEEN, _MAX_UNSEEN = 3, 20


class CaseChecker:
    def __init__(self, task: KernelTask, case: str, kernel: Kernel, file: Path, *, timed: bool) -> None:
        self._task, self._case, self._kernel, self._file, self._timed = task, case, kernel, file, timed
        self._contract, self._dtype = task.contract, getattr(torch, task.contract.dtype)
        self._observations: dict[str, Observation] = {}
        self._slots: list[Slot] = []
        self._results: list[torch.Tensor] = []
        """Where the measured calls leave their outputs: a role may return a tensor of its own."""
        self._timed_calls: Callable[[], None] | None = None
        self._fatal: Fault | None = None
        self._last: dict[str, tuple[Draw, torch.Tensor]] = {}
        self._planter = FaultPlanter(task.contract.gate)

    def check(self, repeat: int) -> CaseRun:
        return self._run_step(lambda: self._check(repeat))

    @property
    def timeable(self) -> bool:
        """Whether the case can be timed. A kernel that failed a check is not."""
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
        return CaseRun(list(self._observations.values()), time, self._fatal, self._planter.caught)

    def _check(self, repeat: int) -> None:
        first = self._task.draw(self._case, "first")
        if not first.expected.any():
            raise BadInput(f"the task is broken: an output of zeros would pass the gate on case {self._case}.")
        self._slots = [slot := Slot(first, self._dtype)]
        self._record("first call", self._call(slot))
        # After a wrong first answer every other check would only say the same again.
        if self._all_passed():
            self._plant(first)
            count = timing.slots_for(slot.size) if self._timed else 2
            self._slots += [Slot(self._task.draw(self._case, f"slot {n}"), self._dtype) for n in range(1, count)]
            self._record("new addresses", self._call(self._slots[1]))
            if self._timed:
                self._prepare_timing()
            for check, draw in self._task.changes(self._case, first):
                self._check_draw(check, draw)
                self._plant(draw)
                # Going back each time makes "only this operand changed" true of the call before, too.
                self._check_draw("inputs restored", first)
        for number in range(repeat):
            self._check_draw(REPEATS, self._task.draw(self._case, f"repeat {number}"))
        slot.load(first)

    def _plant(self, draw: Draw) -> None:
        """Plant faults in the output of the direct call that was just made, if it was right."""
        answered, output = self._last["direct"]
        if answered is draw:
            self._planter.plant(output, draw)

    def _check_draw(self, check: str, draw: Draw) -> None:
        """Load a draw into the first slot, and check both a direct call and the calls that are timed."""
        (slot := self._slots[0]).load(draw)
        # The measured way goes first: a direct call could refresh some state that it never does.
        if self._timed_calls:
            output = self._sample()[1][0]
            self._record(
                f"{check}, as measured", slot.stray_write() or self._read(slot, output, "measured"), draw.exact
            )
        self._record(check, self._call(slot), draw.exact)

    def _call(self, slot: Slot) -> Reading:
        poison(slot.out)
        output = self._call_and_wait(slot)
        if fault := slot.stray_write():
            return fault
        if isinstance(output, Fault):
            return output
        reading = self._read(slot, output, "direct")
        if isinstance(reading, Fault) and reading.code in ("non-finite", "unwritten"):
            with suppress(CannotRun):
                if self._is_right_after_zeroing(slot, output):
                    return Fault("reads-output", "is right only if the output was zeroed first")
        return reading

    def _is_right_after_zeroing(self, slot: Slot, output: torch.Tensor) -> bool:
        slot.out.zero_()
        again = self._call_and_wait(slot)
        # A gate that forgives a few elements would also pass one that merely stays zero.
        if isinstance(again, Fault) or not again[~output.isfinite()].any():
            return False
        return self._passes(read(again, slot.draw, self._contract.gate))

    def _call_and_wait(self, slot: Slot) -> torch.Tensor | Fault:
        with role_errors(self._file):
            result = self._launch(slot)
            if slot.out.is_cuda:
                torch.cuda.synchronize()
            # A copy, in case the role hands back the same tensor of its own every time.
            return result if isinstance(result, Fault) else result.detach().clone()

    def _launch(self, slot: Slot) -> torch.Tensor | Fault:
        if self._contract.reset_output:
            slot.out.zero_()
        arguments = slot.arguments()
        result = self._kernel(**arguments)
        result = arguments["out"] if result is None else result
        return malformed(result, slot.out) or result

    def _read(self, slot: Slot, output: torch.Tensor, way: str) -> Reading:
        reading = read(output, slot.draw, self._contract.gate)
        if self._passes(reading, slot.draw.exact):
            if slot is self._slots[0]:
                self._last[way] = slot.draw, output
        elif way in self._last and self._last[way][0] is not slot.draw and same_bytes(output, self._last[way][1]):
            return Fault("stale", "gave its earlier answer for inputs that have changed")
        return reading

    def _prepare_timing(self) -> None:
        def calls() -> None:
            self._results = []
            for slot in self._slots:
                if isinstance(result := self._launch(slot), Fault):
                    raise RoleFailed(result)
                self._results.append(result)

        with role_errors(self._file):
            calls()
        with role_errors(self._file, "not-capturable"):
            self._timed_calls = timing.captured(calls) if self._contract.timing.method == "graph" else calls
        self._check_draw("first call", self._slots[0].draw)

    def _sample(self) -> tuple[float, torch.Tensor]:
        """Return the microseconds for one call, and the outputs as they were when the clock stopped."""
        assert self._timed_calls
        with role_errors(self._file), torch.no_grad():
            for result in self._results:
                poison(result)
            elapsed = timing.timed(self._timed_calls)
            # Copied on the timed stream before any wait, so that work left running on another one is missed.
            outputs = torch.stack(self._results)
            return elapsed() / len(self._slots), outputs

    def _time(self) -> Samples | None:
        settings = self._contract.timing
        times, checked, reading = [], None, None
        for _ in range(settings.warmups + settings.samples):
            micros, outputs = self._sample()
            if reading is None or checked is None or not torch.equal(outputs, checked):
                checked, reading = outputs, self._worst(outputs)
            self._record("timed calls", reading)
            times.append(round(micros, 4))
        for slot in self._slots:
            if fault := slot.stray_write():
                self._record("timed calls", fault)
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
            self._record("unseen draws", self._worst(outputs))
            times.append(round(micros, 4))
        return times

    def _worst(self, outputs: torch.Tensor) -> Reading:
        readings = [
            read(output, slot.draw, self._contract.gate) for slot, output in zip(self._slots, outputs, strict=True)
        ]
        return max(readings, key=lambda reading: float("inf") if isinstance(reading, Fault) else reading)

    def _record(self, check: str, reading: Reading, exact: bool = False) -> None:
        self._observations.setdefault(check, Observation(check, [], exact)).readings.append(reading)

    def _passes(self, reading: Reading, exact: bool = False) -> bool:
        return not isinstance(reading, Fault) and reading <= (0 if exact else self._contract.gate.limit)

    def _all_passed(self) -> bool:
        return all(
            self._passes(reading, observation.exact)
            for observation in self._observations.values()
            for reading in observation.readings
        )
