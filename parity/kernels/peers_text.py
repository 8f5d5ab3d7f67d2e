"""A candidate's times beside its peers', as text."""

from collections.abc import Iterator

from parity.errors import CANNOT_RUN, FAILED, OK
from parity.host.words import count, table
from parity.kernels.peers import KernelOutcome, PeerComparison

_HEADINGS = {OK: "TIMED", FAILED: "FAIL", CANNOT_RUN: "NOT-RUN"}
_STATES = {"failed": "failed", "not-run": "did not run"}


def peer_lines(found: PeerComparison) -> Iterator[str]:
    names = list(found.cases[0].peers)
    yield f"{_HEADINGS[found.exit_status]:<7} {found.task}: {found.candidate} beside {count(len(names), 'peer')}"
    yield f"  ran: {found.machine.device['name']}, contract {found.contract}, one process for each kernel"
    rows = [["case", "candidate", *names, "fastest peer", "speed-up"]]
    cases = found.cases + found.unlisted
    for case in cases:
        times = map(str, (case.candidate, *case.peers.values()))
        rows.append([case.case, *times, case.fastest or "-", f"{case.speedup:.2f}x" if case.speedup else "-"])
    yield from table(rows, "  ")
    yield from _reasons("the candidate", {case.case: case.candidate for case in cases})
    for name in names:
        yield from _reasons(name, {case.case: case.peers[name] for case in cases})
    if found.speedup:
        mean = f"{found.speedup:.2f}x, the geometric mean of {count(len(found.cases), 'case')}"
        yield f"  speed-up over the fastest peer: {mean}"
    if found.unlisted_speedup:
        shapes = f"{count(len(found.unlisted), 'unlisted shape')}, drawn with seed {found.shape_seed}"
        yield f"  on {shapes}: {found.unlisted_speedup:.2f}x"
    if absent := [name for name in names if any(case.peers[name].state == "not-run" for case in cases)]:
        yield f"  note: a peer that did not run might be faster: {', '.join(absent)}"


def _reasons(name: str, outcomes: dict[str, KernelOutcome]) -> Iterator[str]:
    """Yield a line for each distinct reason why a kernel has no time, with the cases that it applies to."""
    for outcome in dict.fromkeys(one for one in outcomes.values() if one.state != "timed"):
        cases = [case for case, one in outcomes.items() if one == outcome]
        where = "" if len(cases) == len(outcomes) else f" on {', '.join(cases)}"
        yield f"  {name} {_STATES[outcome.state]}{where}: {outcome.reason}"
