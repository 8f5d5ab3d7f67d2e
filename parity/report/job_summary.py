"""The guard's summary for GitHub Actions, which lists every violation where annotations stop at ten."""

from collections.abc import Sequence

from parity.report.markup import code
from parity.review.policy.rules import Violation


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
