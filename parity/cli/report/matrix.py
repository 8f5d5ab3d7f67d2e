"""`parity status`, as text and as JSON."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from parity.run.status.overview import FindingGroup, OpenFinding, Overview, RowStatus, TargetStatus, finding_groups
from parity.store.host.words import age, count, indented, table


def overview_lines(overview: Overview) -> Iterator[str]:
    if not overview.rows:
        yield "no rows yet. Add one: parity add ROW --model REPO_OR_DIR"
    groups = finding_groups(overview)
    grouped = {name: number for number, group in enumerate(groups, 1) for name in group.ids}
    for row in overview.rows:
        yield f"{row.row}: {row_summary(row)}{f'  (owner: {row.owner})' if row.owner else ''}"
        if row.error:
            yield from indented(f"cannot be read: {row.error}")
        yield from table([[each.target, each.status, target_detail(each)] for each in row.targets], "  ")
        yield from (f"  {line}" for line in link_lines(row))
        if row.compiled:
            yield "  compiled without a GPU, which is not a pass: " + ", ".join(map(" ".join, row.compiled.items()))
        for target, platforms in row.lost_anchors.items():
            yield f"  {target} lost its anchor for {', '.join(platforms)}, so only the oracle judges it there"
            yield f"    next: parity golden propose {row.row} --target {target} --reason 'WHY'"
        for finding in row.findings:
            yield from _finding_lines(finding, grouped.get(finding.id))
        for state in row.closed if len(overview.rows) == 1 else ():
            yield f"  finding {state.finding.id}: closed as {state.stage}{', self-reviewed' * state.self_reviewed}"
    for number, group in enumerate(groups, 1):
        yield from _group_lines(number, group)
    for revision in overview.waiting:
        yield f"revision by {revision.signer} awaits a second signer: parity review {revision.short}"
    steps = (finding.step for row in overview.rows for finding in row.findings)
    if overview.signing_advice and (overview.waiting or any(step.action != "run" for step in steps)):
        yield overview.signing_advice
    yield from notices(overview)


def notices(overview: Overview) -> Iterator[str]:
    """Yield what every report must say about how far its reviews can be trusted."""
    for recovery in overview.recoveries:
        day, reason = recovery.event.created[:10], " ".join(recovery.event.reason.split())
        yield f"key recovery on {day} by {recovery.signer}, with no second signer: {reason}"
    if overview.self_review:
        yield "self-reviewed: this workspace lets an author approve their own work"


def row_summary(row: RowStatus) -> str:
    passed = f" on {row.passed} of {count(len(row.targets), 'target')}" if row.status == "passing" else ""
    synthetic = ", synthetic weights" if row.definition and row.definition.model.seeded else ""
    return f"{row.status}{passed}{synthetic}"


def link_lines(row: RowStatus) -> Iterator[str]:
    """Say which kernel rows this row's targets use, or which models use this row's candidate."""
    for link in row.links:
        if link.row == row.row:
            status = f"{link.kernel_status} on {link.backend}"
            yield f"{link.target} runs the candidate of {link.kernel_row}, which is {status}"
        else:
            yield f"its candidate runs in {link.row} {link.target}, which is {link.status}"


def target_detail(target: TargetStatus) -> str:
    if (run := target.latest) is None:
        return ""
    parts = [f"{run.verdict} {age(run.created)} on {run.platform}, receipt {run.id[:12]}"]
    if run.revision:
        parts[0] += f", commit {run.revision[:10]}{'+dirty' * run.dirty}"
    if target.changed:
        edited = f" ({', '.join(target.edited[:3])}{', ...' * (len(target.edited) > 3)})" if target.edited else ""
        parts.append(f"changed since: {', '.join(target.changed)}{edited}")
    if target.unidentified:
        parts.append(f"the engine may have changed since, as {target.unidentified}")
    return "; ".join([*parts, *run.labels])


def finding_stage(finding: OpenFinding) -> str:
    state = finding.state
    cause = f" as {state.diagnosis.event.cause}" if state.diagnosis else ""
    rate = f"{finding.tally.failures} of {finding.tally.tries} tries failed"
    closes = f"so it closes after {count(finding.passes_to_close, 'passing run')} in a row"
    kind = "flaky" if finding.tally.flaky else "it has come back"
    flaky = [f"{kind}: {rate}, {closes}"] if finding.tally.flaky or finding.passes_to_close > 1 else []
    return "; ".join([f"{state.stage}{cause}, first seen {age(state.finding.first.created)}", *flaky, *finding.labels])


def _finding_lines(finding: OpenFinding, group: int | None) -> Iterator[str]:
    yield f"  finding {finding.id}: {finding_stage(finding)}{f'; see group {group} below' if group else ''}"
    if not group:
        yield f"    next, {finding.step.what}:"
        yield f"      {finding.step.command}"


def _group_lines(number: int, group: FindingGroup) -> Iterator[str]:
    yield f"group {number}: {len(group.findings)} findings {group.why}"
    yield from (f"  next, {group.step.what}:", f"    {group.step.command}")
    if group.alternative:
        yield from (f"  or, {group.alternative.what}:", f"    {group.alternative.command}")


def overview_json(overview: Overview) -> dict[str, Any]:
    return {
        "rows": [_row_json(row) for row in overview.rows],
        "groups": [
            {
                "findings": group.ids,
                "command": group.step.command,
                "alternative": group.alternative and group.alternative.command,
            }
            for group in finding_groups(overview)
        ],
        "waiting": [revision.id for revision in overview.waiting],
        "recoveries": [revision.id for revision in overview.recoveries],
        "self_reviewed": overview.self_review,
    }


def _row_json(row: RowStatus) -> dict[str, Any]:
    return {
        "row": row.row,
        "status": row.status,
        "owner": row.owner,
        "passed": row.passed,
        "targets": [_target_json(target) for target in row.targets],
        "findings": [finding.id for finding in row.findings],
        "next": [
            {"finding": each.id, "stage": each.state.stage, "command": each.step.command, **asdict(each.tally)}
            | {"passes_to_close": each.passes_to_close}
            for each in row.findings
        ],
        "closed": [{"finding": state.finding.id, "as": state.stage} for state in row.closed],
        "error": row.error,
        "compiled": row.compiled,
        "lost_anchors": row.lost_anchors,
        "links": row.links,
    }


def _target_json(target: TargetStatus) -> dict[str, Any]:
    run = target.latest
    return {
        "target": target.target,
        "status": target.status,
        "receipt": run and run.id,
        "created": run and run.created,
        "commit": run and run.revision,
        "dirty": bool(run and run.dirty),
        "labels": run.labels if run else [],
        "changed": target.changed,
        "unidentified": target.unidentified,
    }
