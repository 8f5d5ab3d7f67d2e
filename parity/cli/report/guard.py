"""The guard's result, for the terminal and for a pull request's job summary."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from parity.errors import BadInput
from parity.review.diff.changes import changed_settings, describe
from parity.review.guard import GuardResult
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.rules import Violation
from parity.store.host.actions import code
from parity.store.records.review import Change
from parity.store.workspace.root import Workspace

_NEEDED_FOR_MARGINS = ("numpy", "safetensors")


def _freed_text(change: Change) -> str:
    return f"{describe(change)}: {'; '.join(map(str, changed_settings(change.before, change.after)))}"


def guard_lines(result: GuardResult) -> Iterator[str]:
    yield from (f"{each.path}: needs no review, by the policy: {_freed_text(each)}" for each in result.freed)
    yield from (f"{each.path}: [{each.rule}] {each.message}" for each in result.violations)
    yield (
        f"blocked, with {len(result.violations)} to fix" if result.violations else "ok: no unreviewed protected change"
    )


def freed_json(result: GuardResult) -> list[dict[str, str]]:
    return [{"path": each.path, "key": each.key, "message": _freed_text(each)} for each in result.freed]


def job_summary(workspace: Workspace, result: GuardResult) -> str:
    """Return the violations, the changes that the policy frees, and a review of each new diagnosis and revision."""
    text = guard_markdown(result.violations)
    if result.freed:
        text += "\n### Changes that need no review, by the policy\n\n"
        text += "".join(f"- {code(_freed_text(each))}\n" for each in result.freed)
    return text + (_reviews_markdown(workspace, result.signed) if result.signed else "")


def _reviews_markdown(workspace: Workspace, names: list[str]) -> str:
    # The guard itself needs neither package, and a workflow may have been written not to install them.
    if missing := [name for name in _NEEDED_FOR_MARGINS if not find_spec(name)]:
        return f"\nTo see this change's diagnoses and revisions here, install {' and '.join(missing)} in this job.\n"
    from parity.cli.report.review_summary import summarize
    from parity.cli.report.reviews import review_markdown

    try:
        log = WorkingEventLog(workspace)
        return "".join(review_markdown(summarize(log, log.events[name])) for name in names)
    except BadInput as error:  # the guard's verdict, which names any damaged record, must still be given
        return f"\nThis change's diagnoses and revisions cannot be shown: {code(str(error))}\n"


def guard_markdown(violations: Sequence[Violation]) -> str:
    if not violations:
        return "## parity guard: no unreviewed protected change\n"
    lines = [
        f"## parity guard: blocked, with {len(violations)} to fix\n",
        "| File | Rule | What to do |",
        "|---|---|---|",
    ]
    lines += [f"| {code(each.path)} | {each.rule} | {code(each.message)} |" for each in violations]
    return "\n".join(lines) + "\n"
