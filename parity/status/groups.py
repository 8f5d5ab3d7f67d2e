"""Open findings that one command can take a step further."""

from collections.abc import Iterator
from dataclasses import dataclass

from parity.review.log.event_log import Finding
from parity.review.policy.likeness import alike_groups
from parity.status.next_step import Step, diagnose_command
from parity.status.overview import OpenFinding, Overview


@dataclass(frozen=True, slots=True)
class FindingGroup:
    findings: list[Finding]
    why: str
    """What they have in common, as the end of a sentence that starts with their number."""
    step: Step
    alternative: Step | None = None

    @property
    def ids(self) -> list[str]:
        return [finding.id for finding in self.findings]


def finding_groups(overview: Overview) -> list[FindingGroup]:
    """Return the groups of two or more findings, the largest first."""
    by_step: dict[object, list[OpenFinding]] = {}
    for finding in (finding for row in overview.rows for finding in row.findings):
        step, diagnosis = finding.step, finding.state.diagnosis
        if step.action == "diagnose":
            by_step.setdefault(step.action, []).append(finding)
        elif step.action == "review":
            by_step.setdefault(step.command, []).append(finding)
        elif step.action and diagnosis:
            by_step.setdefault((diagnosis.id, step.action, step.what), []).append(finding)
    groups = [group for members in by_step.values() for group in _groups(members) if len(group.findings) > 1]
    return sorted(groups, key=lambda group: -len(group.findings))


def _groups(members: list[OpenFinding]) -> Iterator[FindingGroup]:
    step, findings = members[0].step, [each.state.finding for each in members]
    if step.action == "diagnose":
        yield from map(_undiagnosed, alike_groups(findings))
    elif step.action == "review":
        yield FindingGroup(findings, "wait for the same review", step)
    else:
        yield FindingGroup(findings, "have the same diagnosis", Step(step.what, _remedy(step, findings)))


def _undiagnosed(findings: list[Finding]) -> FindingGroup:
    ids = [finding.id for finding in findings]
    diagnose = diagnose_command(ids)
    if findings[0].left_only_its_anchor:
        rows = " ".join(dict.fromkeys(finding.row for finding in findings))
        what = "sign a diagnosis and new anchors for those that rounding explains"
        propose = Step(what, f"parity golden propose {rows} --rounding --reason 'WHY'")
        return FindingGroup(findings, "only left their anchors", propose, Step("if it explains none", diagnose))
    receipt = findings[0].opening_receipt()
    has_outputs = receipt and receipt.judgement.against != "reference"
    explain = Step("to find the cause first", f"parity explain {' '.join(ids)}") if has_outputs else None
    return FindingGroup(findings, "look alike", Step("sign one diagnosis with their cause", diagnose), explain)


def _remedy(step: Step, findings: list[Finding]) -> str:
    rows, targets = (list(dict.fromkeys(getattr(each, name) for each in findings)) for name in ("row", "target"))
    if step.action == "run":
        return f"parity run {' '.join(rows)}" + (f" --target {targets[0]}" if len(targets) == 1 else "")
    named = " ".join(f"--finding {finding.id}" for finding in findings)
    if step.action == "revise":
        return f"parity revise {named} --reason 'WHY'"
    anchors = list(dict.fromkeys(f"--target {finding.row}/{finding.target}" for finding in findings))
    # A proposal of several anchors names their findings by itself.
    return f"parity golden propose {' '.join(anchors if len(anchors) > 1 else [*anchors, named])} --reason 'WHY'"
