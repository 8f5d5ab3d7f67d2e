"""What has changed since the target's last passing run."""

from collections.abc import Iterator

from parity.explain.causes import Cause
from parity.store.ledger.compare import Difference

_SHOWN = 4


def difference_text(difference: Difference) -> str:
    def short(value: object) -> str:
        text = "unset" if value is None else str(value)
        return text[:12] if len(text) in (40, 64) and text.isalnum() else text[:80]

    return f"{difference.section} {difference.name}: {short(difference.first)} -> {short(difference.second)}"


def listed(differences: list[Difference]) -> str:
    more = f"; and {len(differences) - _SHOWN} more" if len(differences) > _SHOWN else ""
    return "; ".join(map(difference_text, differences[:_SHOWN])) + more


def changed(differences: list[Difference]) -> Iterator[Cause]:
    """Yield the files and runtime that changed since the last pass. These rank below a fault that the output shows."""
    files = [each for each in differences if each.section == "artifacts" and each.name != "weights"]
    # A run that failed early has not yet shown its files or its runtime.
    if files := [each for each in files if each.second is not None]:
        summary = "the engine loaded other files than when it last passed"
        yield Cause("artifact", summary, listed(files), files[0].name, "artifact")
    machine = [each for each in differences if each.section in ("runtime", "device") and each.second is not None]
    if machine := machine + [each for each in differences if each.section == "environment"]:
        summary = "the runtime has changed since the last pass"
        yield Cause("runtime", summary, listed(machine), machine[0].name, "environment")


def rebuilt(differences: list[Difference]) -> Iterator[Cause]:
    """Yield a cause if the engine's executables changed since the last pass."""
    if programs := [each for each in differences if each.section == "executables" and each.name != "dump"]:
        yield Cause("runtime", "the engine's code has changed since the last pass", listed(programs), programs[0].name)
