"""One change of a revision, as old beside new."""

from dataclasses import dataclass, field
from statistics import median

from parity.review.diff.changes import Setting, changed_settings, describe, loosened_settings, value_text
from parity.review.diff.golden_diff import GoldenDiff, PromptText, TokenChange, golden_diff
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.permissions import changed_fields, is_new_model
from parity.review.policy.rules import CONTRACT_FIELDS
from parity.store.host.words import count, quoted, token
from parity.store.records.review import Change


@dataclass(frozen=True, slots=True)
class OldAndNew:
    """One difference. `old` is None for something that is added, and `new` for something that is removed."""

    what: str
    old: str | None
    new: str | None
    note: str = ""
    suspicious: bool = False
    is_token: bool = False
    """A moved token, of which a short review shows only the first few. Every other difference is always shown."""


@dataclass(frozen=True, slots=True)
class ChangeSummary:
    title: str
    overview: str = ""
    differences: list[OldAndNew] = field(default_factory=list)
    moved: list[TokenChange] = field(default_factory=list)
    loosened: list[str] = field(default_factory=list)
    suspicious: bool = False
    is_unreadable: bool = False
    anchor: str = ""
    """The row, target and platform, if the change gives an anchor other IDs."""

    @property
    def moves_only_tokens(self) -> bool:
        return all(each.is_token for each in self.differences)

    @property
    def is_routine(self) -> bool:
        """Whether it is an anchor in which nothing but tokens moved, and none of them suspiciously."""
        return bool(self.anchor) and self.moves_only_tokens and not self.suspicious

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.suspicious, -max((each.margin.nats for each in self.moved if each.margin), default=0)


def margins_text(moved: list[TokenChange]) -> str:
    if not (known := [each.margin for each in moved if each.margin]):
        return "no known margin"
    widest = f"{max(known).nats:.3g} nats{' or more' if max(known).is_bound else ''}"
    if len(known) == 1:
        return f"a margin of {widest}"
    return f"margins up to {widest} (median {median(each.nats for each in known):.3g})"


def summarize_change(log: WorkingEventLog, change: Change) -> ChangeSummary:
    title = f"{describe(change)}{_label(change)}: {change.path}"
    if change.key.is_golden and change.new:
        if diff := golden_diff(log.workspace, change):
            return _golden_summary(title, change, diff)
        missing = "warning: the files with the signed hashes are not here, so their tokens cannot be shown"
        return ChangeSummary(title, missing, suspicious=True, is_unreadable=True)
    if change.before is None and change.after is None:
        old, new = ((digest or "none")[:12] for digest in (change.old, change.new))
        return ChangeSummary(title, f"{old} -> {new}. Read it with `git diff`.")
    loosened = loosened_settings(change)
    differences = [
        each
        for setting in changed_settings(change.before, change.after)
        for each in _compared(setting, setting in loosened)
    ]
    texts = [f"{change.key.name} {each}" for each in loosened]
    if change.key.kind == "target" and change.new is None:
        texts.append(f"{change.key.name} is no longer checked")
    differences.sort(key=lambda each: not each.suspicious)
    return ChangeSummary(title, "", differences, loosened=texts, suspicious=bool(texts))


def _label(change: Change) -> str:
    kind, edited = change.key.kind, bool(change.old and change.new)
    if kind == "contract" or (kind == "target" and edited and changed_fields(change) & CONTRACT_FIELDS):
        return " (CHANGE OF CONTRACT)"
    if kind == "pin" and edited and not is_new_model(change) and "kernel" not in changed_fields(change):
        return " (THE SAME WEIGHTS)"
    return " (NEW IDS FOR THE SAME PIN AND PROMPTS)" if change.refresh else ""


def _compared(setting: Setting, is_loosened: bool) -> list[OldAndNew]:
    name, before, after = setting
    if name not in ("", "lines"):
        return [OldAndNew(name, value_text(before), value_text(after), "looser" if is_loosened else "", is_loosened)]
    gone = [OldAndNew("", value_text(each), None) for each in before or () if each not in (after or ())]
    added = [OldAndNew("", None, value_text(each)) for each in after or () if each not in (before or ())]
    return gone + added or [OldAndNew("lines", "as they were", "reordered or repeated")]


def _golden_summary(title: str, change: Change, diff: GoldenDiff) -> ChangeSummary:
    moved = sorted(diff.moved, key=lambda each: (not each.is_suspicious, -(each.margin.nats if each.margin else 0)))
    overview = f"beside {diff.compared_with}: other IDs in {count(len(moved), 'prompt')}, the same in {diff.kept}"
    settings = [each for name, pair in diff.settings.items() for each in changed_settings(*pair, name)]
    loosened = [each for each in settings if each.before is not None and each.is_loosened]
    differences = [
        *map(_moved_token, moved),
        *(OldAndNew("prompt", _prompt(each), None) for each in diff.removed),
        *(OldAndNew("prompt", None, _prompt(each)) for each in diff.added),
        *(each for setting in settings for each in _compared(setting, setting in loosened)),
    ]
    texts = [f"{change.key.name} {each}, from which the limits follow" for each in loosened]
    if diff.removed:
        texts.append(f"{change.key.name} drops {count(len(diff.removed), 'prompt')} from its {change.key.kind}")
    is_suspicious = bool(texts) or any(each.is_suspicious for each in moved)
    return ChangeSummary(
        title,
        f"{overview}, with {margins_text(moved)}" if moved else overview,
        differences,
        moved,
        texts,
        is_suspicious,
        anchor=change.key.name if change.key.kind == "anchor" else "",
    )


def _prompt(text: PromptText) -> str:
    return f"{quoted(text.prompt)}, continued by {quoted(text.output)}"


def _moved_token(moved: TokenChange) -> OldAndNew:
    old, new = (
        f"{token(*(chosen or (None, None)))}{f', then {quoted(rest)}' if rest else ''}"
        for chosen, rest in ((moved.old, moved.old_rest), (moved.new, moved.new_rest))
    )
    margin = f"{moved.margin.nats:.3g} nats{' or more' if moved.margin.is_bound else ''}" if moved.margin else "unknown"
    where = f"prompt {moved.prompt} ({moved.case}), position {moved.position}, after {quoted(moved.context)}"
    note = f"margin {margin}{f'; {moved.direction}' if moved.direction else ''}"
    return OldAndNew(where, old, new, note, moved.is_suspicious, is_token=True)
