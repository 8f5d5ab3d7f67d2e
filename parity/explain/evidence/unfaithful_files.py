"""Causes in a target's quantized files, which the run found by comparing them with the pin."""

from typing import cast, get_args

from parity.explain.causes import Cause
from parity.explain.recorded_run import RecordedRun
from parity.store.records.judgement import CauseName
from parity.store.records.quantization import UNFAITHFUL

_EVIDENCE = "the quantized files are no faithful copy of the pin, so the engine was not run. Convert them again"


def file_faults(run: RecordedRun) -> list[Cause]:
    """Return a cause for each way in which the quantized files differ from the pin."""
    found = [(each.code.removeprefix(UNFAITHFUL), each) for each in run.problems if each.code.startswith(UNFAITHFUL)]
    return [
        Cause(
            cast(CauseName, name) if name in get_args(CauseName) else "weights",
            problem.message,
            _EVIDENCE,
            run.target.quantized,
            "artifact",
        )
        for name, problem in found
    ]
