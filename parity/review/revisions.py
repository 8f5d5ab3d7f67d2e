"""Drafting and signing a revision."""

from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from parity.errors import BadInput
from parity.host.git import Repository
from parity.ledger.receipts import Sealed
from parity.review import changes
from parity.review.book import Finding
from parity.review.chains import routes
from parity.review.desk import Desk
from parity.review.events import REVISIONS, Filed, write_event
from parity.review.guard import merge_base
from parity.review.permits import standing_approvals
from parity.review.rules import objection
from parity.review.state import open_findings, state_of, unapproved_inputs
from parity.schema.codec import FORMAT, now
from parity.schema.review import Change, Closing, Resolution, Revision
from parity.workspace.items import Item, bears_on, inputs_of, split_key
from parity.workspace.root import Workspace
from parity.workspace.signers import read_signers
from parity.workspace.tree import FOLDERS, CommitTree

_TRUNKS = ("origin/HEAD", "origin/main", "origin/master", "main", "master")
_LOOK_BACK = 20


@dataclass(frozen=True, slots=True)
class Motion:
    """Why a revision is made, and by whom."""

    reason: str
    key: Path | None = None
    findings: list[str] = field(default_factory=list)
    supersede: bool = False
    base: str | None = None


def revise(workspace: Workspace, motion: Motion) -> Filed[Revision]:
    with workspace.locked():
        desk = Desk(workspace)
        findings = named_findings(desk, motion)
        found = uncovered(desk, motion.base) or [each for finding in findings for each in _since_failure(desk, finding)]
        if not found:
            raise BadInput(
                "nothing to revise: no protected edit lacks an approved revision. For committed edits, pass --base REF."
            )
        filed = draft(desk, motion, found)
        write_event(workspace, filed)
    return filed


def named_findings(desk: Desk, motion: Motion) -> list[Finding]:
    if not motion.reason.strip():
        raise BadInput("--reason is empty. Say why, for the reviewer.")
    if motion.supersede and not motion.findings:
        raise BadInput("--supersede needs --finding.")
    findings = [desk.finding(name) for name in motion.findings]
    for finding in findings:
        if not (state := state_of(desk, finding)).is_open:
            raise BadInput(f"{finding.id} is closed, as {state.stage}, so it allows no further change.")
    return findings


def draft(
    desk: Desk, motion: Motion, found: list[Change], staged: list[str] | None = None, receipt: Sealed | None = None
) -> Filed[Revision]:
    """A signed revision, not yet written."""
    findings = named_findings(desk, motion)
    rows = {split_key(change.key)[1] for change in found}
    closings = [
        each for finding in desk.findings.values() if finding.row in rows for each in desk.of(finding.id, Closing)
    ]
    earlier = desk.approved_revisions(change.key for change in found)
    revision = Revision(
        motion.reason,
        found,
        findings=[finding.id for finding in findings],
        resolves={each.id: how for each in findings if (how := _resolution(desk, each, found, motion.supersede))},
        staged=staged or [],
        receipt=receipt.id if receipt else None,
        format=FORMAT,
        created=now(),
        follows=[each.id for each in (*earlier, *closings)],
    )
    return desk.sign(REVISIONS, revision, motion.key, about=revision)


def _resolution(desk: Desk, finding: Finding, found: list[Change], supersede: bool) -> Resolution | None:
    own = [change for change in found if bears_on(change.key, finding.row, finding.target)]
    if not own:
        raise BadInput(f"none of these changes bears on {finding.id}, a finding of {finding.row} {finding.target}.")
    if any(change.key.startswith("target:") and change.new is None for change in own):
        return "retired"
    # After the cause artifact, a corrected pin is the remedy, and a pass then closes the finding as fixed.
    remedy = any(
        diagnosis.event.cause == "artifact"
        for diagnosis in [each for each, _ in standing_approvals(desk, finding)] + desk.diagnoses(finding)
    )
    repinned = any(
        each.key.startswith("pin:") and (each.before or {}).get("files") != (each.after or {}).get("files")
        for each in own
    )
    return "superseded" if supersede or (repinned and not remedy) else None


def objections(desk: Desk, revision: Revision) -> list[str]:
    """What the guard would say against it as things stand, even once it is approved."""
    found = []
    for change in revision.changes:
        row = split_key(change.key)[1]
        live = {state.finding.id for state in open_findings(desk, row)} | (
            set(revision.findings) & desk.findings.keys()
        )
        if broken := objection(desk, revision, change, [desk.findings[name] for name in sorted(live)]):
            found.append(f"{change.key}: {broken[1]}")
    return found


def uncovered(desk: Desk, ref: str | None) -> list[Change]:
    """Edits since `ref`. By default since HEAD or, if there are none, since the last commit that gives some."""
    repository = desk.workspace.need_repository("a revision")
    if ref:
        return _uncovered(desk, repository, merge_base(repository, ref)[1])
    if desk.head is None:
        return []
    if found := _uncovered(desk, repository, desk.head.commit):
        return found
    for commit in _earlier_commits(repository, desk.head.commit):
        if {each.key for each in read_signers(CommitTree(repository, commit))}.isdisjoint(
            each.key for each in desk.signers
        ):
            break
        if found := _uncovered(desk, repository, commit):
            return found
    return []


def _earlier_commits(repository: Repository, head: str) -> list[str]:
    """Where this branch left the trunk or, on a trunk that has no remote, the commits before its last edits."""
    for trunk in _TRUNKS:
        if repository.commit(trunk) and (fork := repository.ask("merge-base", trunk, head)):
            if fork != head or trunk.startswith("origin/"):
                return [fork]
            break
    folders = [repository.prefix + folder for folder in FOLDERS[:3]]
    log = repository.ask("log", "--first-parent", f"-{_LOOK_BACK}", "--format=%H", head, "--", *folders) or ""
    return [parent for commit in log.split() if (parent := repository.commit(f"{commit}^"))]


def _uncovered(desk: Desk, repository: Repository, commit: str) -> list[Change]:
    workspace = desk.workspace
    base = changes.tree_at(workspace, repository, commit)
    rows = changes.touched_rows(workspace, changes.differing_paths(workspace, repository, base))
    old, new = changes.items_of(base, rows, base.prefix), changes.items_of(workspace, rows, repository.prefix)
    found, spent = [], desk.spent(base)
    for key in old | new:
        start, end = old.get(key), changes.digest_at(new, key)
        if changes.digest_at(old, key) == end or changes.is_free(key, old):
            continue
        goldens = changes.golden_at(base, old, key), changes.golden_at(workspace, new, key)
        change = replace(
            changes.change_of(key, start, new.get(key)), refresh=changes.refreshes(key, old, new, *goldens)
        )
        approved = routes(desk, key, change.old, spent)
        if not any(route[-1][1].new == end and not _blocked(desk, route[-1][0].event) for route in approved):
            found.append(change)
    return found


def _blocked(desk: Desk, revision: Revision) -> bool:
    return bool(objections(desk, revision))


def _since_failure(desk: Desk, finding: Finding) -> list[Change]:
    """Changes that landed without regard to a finding, as when it was opened on another branch."""
    items, first = desk.items(finding.row), finding.first
    inputs = inputs_of(items, finding.row, finding.target, first.platform)
    found = []
    for key in unapproved_inputs(desk, finding, inputs, first.platform):
        old = Item(f"models/{finding.row}.toml", first.inputs[key]) if key in first.inputs else None
        goldens = split_key(key)[0] in ("oracle", "anchor") and key in inputs and old is not None
        same_pin = all(
            inputs.get(each) == value for each, value in first.inputs.items() if each.startswith(("pin:", "prompts:"))
        )
        found.append(replace(changes.change_of(key, old, items.get(key)), refresh=goldens and same_pin))
    return found
