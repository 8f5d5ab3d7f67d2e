"""The one way to get an oracle, whether from the reference, from a trusted engine or from quantized weights."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Self, TypeVar

from parity.reference.cache import cached
from parity.reference.capture import EVERYTHING, Calibration, capture, encode_suite
from parity.reference.model import Reference
from parity.reference.trusted import calibrate_along, capture_from_server, capture_from_target, with_noise_of_two
from parity.store.records.golden import Expected
from parity.store.records.oracle import Oracle
from parity.store.records.row import Row, Suite, Target
from parity.store.workspace.job import JobSpec

T = TypeVar("T")


class OracleBuilder:
    """Gives a model's prompts and oracles. It starts the reference on first use, and stops it when its block ends.

    With `use_cache`, whatever was computed before comes from the user's cache, and may then need no reference at all.
    A golden that is to be committed is always computed.
    """

    def __init__(self, reference: Reference, wanted: Calibration = EVERYTHING, *, use_cache: bool = False) -> None:
        self._reference, self._wanted, self._use_cache = reference, wanted, use_cache
        self._until_done = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._until_done.close()

    @cached_property
    def reference(self) -> Reference:
        return self._until_done.enter_context(self._reference)

    def suite(self, choice: object, choose: Callable[[Reference], Suite]) -> Suite:
        """Return prompts that are fitted to the model. `choice` names all else that `choose` depends on."""
        return self._computed([choice], Suite, lambda: choose(self.reference))

    def from_reference(
        self, row: Row, suite: Suite, source: str | None = None, vet: Callable[[list[Expected]], None] | None = None
    ) -> Oracle:
        """Return the reference's own oracle. `source` names the prompts' file, if that is not yet the row's.

        `vet` gets the tokenized prompts before any long work, and may refuse them.
        """

        def compute() -> Oracle:
            if vet:
                vet(encode_suite(self.reference, row, suite, source))
            return capture(self.reference, row, suite, source, self._wanted)

        return self._computed([suite, self._wanted, self._reference.job.target], Oracle, compute)

    def from_target(self, row: Row, suite: Suite, name: str) -> Oracle:
        """Return the oracle of one of the row's targets, with that target's own noise. It needs no weights here."""
        return capture_from_target(self.reference, row, suite, name, self._wanted)

    def from_server(
        self, row: Row, suite: Suite, server: Target, source: str, vet: Callable[[list[Expected]], None]
    ) -> tuple[Suite, Oracle]:
        """Return the prompts that a trusted server answers, and its oracle. Only the noise can come from the cache."""
        prompts = encode_suite(self.reference, row, suite, source)
        vet(prompts)
        answered, served = capture_from_server(self.reference, server, row, suite, prompts)
        inputs = [served.golden, served.top_ids.tolist(), self._wanted, self._reference.job.target]
        own = self._computed(inputs, Oracle, lambda: calibrate_along(self.reference, served, self._wanted))
        return answered, with_noise_of_two(served, own)

    def from_quantized(self, job: JobSpec, oracle: Oracle, files: dict[str, str]) -> Oracle:
        """Return a quantized target's golden, for the prompts of the row's `oracle`. The target decides its noise.

        The reference must be the target's, whose files have these hashes. Raise WrongFiles if they are unfaithful.
        """

        def compute() -> Oracle:
            from parity.reference.dequantized.capture import capture_quantized

            return capture_quantized(job, self._reference, oracle, files)

        target = job.target
        settings = [target.engine, target.dtype, target.logprobs, target.kv_cache, target.quantize_on_load]
        self._until_done.callback(self._reference.stop)  # it may hold a dequantized copy before it has started
        return self._computed([oracle.golden, files, settings], Oracle, compute)

    def _computed(self, inputs: list[object], kind: type[T], compute: Callable[[], T]) -> T:
        if not self._use_cache:
            return compute()
        return cached([self._reference.job.pin.files, *inputs], kind, compute)
