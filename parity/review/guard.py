"""The guard, which compares the working tree with a base branch and reports what breaks `policy/rules.py`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from shlex import quote

from parity.errors import BadInput, CannotRun
from parity.review.diff.changes import Snapshot, change_between, describe, differing_paths, touched_rows, tree_at
from parity.review.log.event_log import EventLog, Finding
from parity.review.log.events import event_id, event_paths
from parity.review.log.source_history import SourceHistory, merge_base
from parity.review.policy.coverage import coverage, findings_that_hold, is_free, moves_only_the_engine, needs_no_review
from parity.review.policy.permissions import is_new_model
from parity.review.policy.record_checks import damaged_records, invalid_events, uncommitted_fixes, unreviewed_findings
from parity.review.policy.rules import Rule, Violation
from parity.review.policy.state import state_of
from parity.review.trust import WORKING_ALONE, Trust, active_signers, advice_without_a_key, has_one_person
from parity.store.host.git import Repository
from parity.store.records.keys import Key
from parity.store.records.review import Change, Diagnosis, Policy, Revision, StoredEvent
from parity.store.workspace.root import Workspace
from parity.store.workspace.signers import read_policy, read_signers
from parity.store.workspace.tree import CommitTree

_POINTER_BYTES = 200


@dataclass(frozen=True, slots=True)
class BaseBranch:
    """The branch that a change will merge into."""

    ref: str
    log: EventLog
    """Only the events that have landed there."""
    policy: Policy


def check_change(
    log: EventLog, base: BaseBranch, change: Change, *, changed_in_base: bool
) -> Violation | Change | None:
    """Return why the guard blocks a change, the change itself if the policy frees it, or None if it is covered."""
    landed = base.log
    used = {each.id for each in landed.approved_revisions([change.key])}
    closed = {each.id for each in landed.findings_of(change.key.row) if not state_of(landed, each).is_open}
    findings = [each for each in log.findings_of(change.key.row) if each.id not in closed]
    is_covered, objection = coverage(log, change, used, findings)
    if is_covered:
        return None
    if objection:
        approved = f"{describe(change)}, and revision {objection.revision.short} is approved."
        return Violation(change.path, objection.rule, f"{approved} But {objection.reason}. {objection.advice}")
    is_rejected = any(map(log.rejections, _revisions_of(log, change)))
    if base.policy.free_engine_location and not is_rejected and is_free(log, change, used, findings):
        return change
    rule, advice = _why_uncovered(log, change, quote(base.ref), findings, changed_in_base)
    if base.policy.free_engine_location and moves_only_the_engine(change) and not is_rejected:
        holding = findings_that_hold(change, findings)[0]
        advice += f" The policy would free this change, but for the finding {holding.id}."
    if log.trust.sole_signer and not log.trust.self_review and change.key.row:
        advice += f" {WORKING_ALONE}"
    return Violation(change.path, rule, describe(change) + advice)


def _why_uncovered(
    log: EventLog, change: Change, ref: str, findings: list[Finding], changed_in_base: bool
) -> tuple[Rule, str]:
    """Return the rule that a change without approved revisions breaks, and the end of the sentence about it."""
    if not log.trust.signers:
        advice = "Undo it, or land signers first with `parity signer add WHO PUBLIC_KEY_FILE`."
        return Rule.NEEDS_REVISION, f", and the base has no signers to approve that. {advice}"
    exact = _revisions_of(log, change)
    unapproved = [each for each in exact if not log.approvals(each)]
    if waiting := [each for each in unapproved if not log.rejections(each)]:
        short = waiting[-1].short
        return Rule.NEEDS_APPROVAL, f", and revision {short} awaits a second signer: `parity review {short}`."
    if unapproved:
        rejected = f"{log.rejections(unapproved[-1])[0].signer} rejected revision {unapproved[-1].short}"
        settle = f"they can approve it after all with `parity review {unapproved[-1].short}`"
        return Rule.REJECTED, f", and {rejected}. Undo it, or settle that review: {settle}."
    command, no_key = _covering_command(log, change, ref, findings), advice_without_a_key(log.trust.signers)
    if changed_in_base:
        merge = f"Run `git merge {ref}` or rebase, and then {command}."
        return Rule.NEEDS_REVISION, f", both here and in the base. {merge} {no_key}"
    if exact:
        used = f"Revision {exact[-1].short} approved that once, and an approval works once"
        return Rule.NEEDS_REVISION, f". {used}. Make a new one: {command}. {no_key}"
    advice = f" without an approved revision. Undo it, or run {command} and have a second signer approve."
    if change.refresh:
        advice += " It changes IDs for the same pin and prompts, so the revision must name a diagnosed finding."
    return Rule.NEEDS_REVISION, f"{advice} {no_key}"


def _covering_command(log: EventLog, change: Change, ref: str, findings: list[Finding]) -> str:
    """Return the command that signs a revision of a change. Other weights or prompts need a new oracle with it."""
    key = change.key
    has_oracle = bool(key.row) and {Key.of("pin", key.row), Key.of("oracle", key.row)} <= log.items(key.row).keys()
    command = (
        f"golden propose {key.row}" if has_oracle and (key.kind == "prompts" or is_new_model(change)) else "revise"
    )
    concerned = [each for each in findings if key.bears_on(each.row, each.target) and state_of(log, each).is_open]
    return f"`parity {command}{''.join(f' --finding {each.id}' for each in concerned)} --base {ref} --reason TEXT`"


def _revisions_of(log: EventLog, change: Change) -> list[StoredEvent[Revision]]:
    """Return the revisions that hold exactly this change, whether or not they are approved."""
    wanted = (change.key, change.old, change.new)
    return [
        revision
        for revision in log.revisions
        if wanted in ((each.key, each.old, each.new) for each in revision.event.changes)
    ]


@dataclass(frozen=True, slots=True)
class GuardResult:
    violations: list[Violation]
    """Everything that must be mended before the working tree may merge."""
    freed: list[Change] = field(default_factory=list)
    """The changes that land without a review because of the policy `free_engine_location`."""
    signed: list[str] = field(default_factory=list)
    """The IDs of the diagnoses and revisions that the change brings."""


def guard(workspace: Workspace, ref: str) -> GuardResult:
    """Check whether the working tree may merge into `ref`."""
    repository = workspace.need_repository("the guard")
    try:
        return _guard(workspace, repository, ref)
    except CannotRun as error:
        raise BadInput(f"{error} The guard needs git and OpenSSH's ssh-keygen.") from None


def _guard(workspace: Workspace, repository: Repository, ref: str) -> GuardResult:
    tip_commit, base_commit = merge_base(repository, ref)
    base = tree_at(repository, base_commit)
    tip = base if tip_commit == base_commit else tree_at(repository, tip_commit)
    differing = differing_paths(workspace, repository, base)
    _refuse_pointers(workspace, base)
    damaged = damaged_records(workspace, repository, base, tip_commit, differing)
    if links := _links(workspace, differing):
        return GuardResult(links + damaged)

    signers, policy = read_signers(tip), read_policy(tip)
    landed_ids = frozenset(event_id(path) for tree in (tip, base) for path in event_paths(tree))
    trust = Trust(active_signers(signers), policy.self_review, landed_ids, sole_signer=has_one_person(signers))
    history = SourceHistory(repository)
    log = EventLog([workspace, tip, base], trust, [each.path for each in damaged], history)
    landed = EventLog([tip, base], trust, history=history)
    invalid = invalid_events(log, workspace, base_commit, has_signers=bool(signers))

    rows = touched_rows(workspace, differing)
    forked, new = Snapshot.of(base, rows, base.prefix), Snapshot.of(workspace, rows, repository.prefix)
    old = forked if tip is base else Snapshot.of(tip, rows, tip.prefix)
    changes = list(_uncovered_changes(log, BaseBranch(ref, landed, policy), forked, old, new))
    violations = [
        *damaged,
        *invalid,
        *unreviewed_findings(log, landed, history, base_commit),
        *uncommitted_fixes(log, history, base_commit),
        *(each for each in changes if isinstance(each, Violation)),
    ]
    signed = [name for name, each in log.events.items() if isinstance(each.event, Diagnosis | Revision)]
    freed = [each for each in changes if isinstance(each, Change)]
    return GuardResult(violations, freed, [name for name in signed if name not in landed_ids])


def _uncovered_changes(
    log: EventLog, base: BaseBranch, forked: Snapshot, old: Snapshot, new: Snapshot
) -> Iterator[Violation | Change]:
    """Check each value that this branch changed, starting from the base's latest value, which a merge replaces."""
    in_base = forked.items | old.items
    for key in forked.items | new.items:
        if new.digest(key) in (forked.digest(key), old.digest(key)) or needs_no_review(base.log, key, in_base):
            continue
        change, changed_in_base = change_between(key, old, new), forked.digest(key) != old.digest(key)
        if found := check_change(log, base, change, changed_in_base=changed_in_base):
            yield found


def _links(workspace: Workspace, differing: set[str]) -> list[Violation]:
    """Report protected files that are symbolic links, whose targets could change without a trace in git."""
    message = "a protected file was replaced by a symbolic link, which no revision can cover. Put the file itself here."
    watched = filter(_may_be_protected, sorted(differing))
    return [Violation(path, Rule.LINK, message) for path in watched if workspace.is_link(path) and workspace.has(path)]


def _may_be_protected(path: str) -> bool:
    """Return whether a file may hold a protected value. models/ often also holds weights, or links to them."""
    if path.startswith("models/"):
        return path.endswith(".toml") and path.count("/") == 1
    return not path.endswith(".md")


def _refuse_pointers(workspace: Workspace, base: CommitTree) -> None:
    """Raise BadInput if a golden is a Git LFS pointer, even one that this branch leaves unchanged."""
    for path in base.list("goldens"):
        if base.blobs[path].size < _POINTER_BYTES and (workspace.root / path).is_file():
            workspace.read(path)
