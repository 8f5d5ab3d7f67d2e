"""Drafting an entry from what changed in the configs."""

from collections import defaultdict

from parity.changelog.check import ChangelogCheck
from parity.changelog.configs import Catalog, Config
from parity.changelog.edit import Draft
from parity.changelog.links import PLACEHOLDER
from parity.errors import BadInput


def draft_entry(check: ChangelogCheck, keys: list[str], messages: list[str]) -> Draft:
    """Draft an entry for `keys`, or else for every changed config that no new entry lists yet."""
    if check.base and not check.base.complete:
        raise BadInput(f"what changed is not known. {check.base.notes[-1]} Give another --base.")
    catalog, changed = check.catalog, check.changed()
    for key in keys:
        if not catalog.select(key):
            hint = f" Did you mean '{nearest}'?" if (nearest := catalog.nearest(key)) else ""
            raise BadInput(f"--key '{key}' matches no config.{hint}")
    wanted = catalog.covered(keys).keys() if keys else catalog.configs.keys() - check.logged.keys()
    pending = [(was, now) for was, now in changed if now.name in wanted and _sentences(was, now)]
    if not pending and not keys:
        if any(now.name in check.logged for _, now in changed):
            raise BadInput("every changed config is already in a new entry. For another, name its configs with --key.")
        raise BadInput("no config differs from the base. Give an earlier --base, or name the configs with --key.")
    changes = defaultdict[str, list[str]](list)
    for was, now in pending:
        for sentence in _sentences(was, now):
            changes[sentence].append(now.name)
    everything = len(wanted if keys else pending)
    description = [message.strip() for message in messages if message.strip()] + [
        sentence if len(names) == everything else f"{sentence} for {', '.join(_shortest(catalog, names))}"
        for sentence, names in changes.items()
    ]
    if not description:
        raise BadInput("those configs do not differ from the base, so say what changed with -m TEXT.")
    keys = list(dict.fromkeys(keys)) or _shortest(catalog, [now.name for _, now in pending])
    return Draft(keys, description, _link(check))


def _sentences(was: Config | None, now: Config) -> list[str]:
    if was is None:
        return [f"Add the config, with image {now.image}" if now.image else "Add the config"]
    sentences = []
    if not was.same_image(now):
        source = f" from {was.image}" if was.image else ""
        sentences.append(f"Update image{source} to {now.image}" if now.image else f"Remove image {was.image}")
    for name in was.fields | now.fields:
        before, after = was.fields.get(name), now.fields.get(name)
        if name != "image" and before != after:
            simple = all(isinstance(value, str | int | float) for value in (before, after))
            sentences.append(f"Change {name} from {before} to {after}" if simple else f"Change {name}")
    return sentences


def _shortest(catalog: Catalog, names: list[str]) -> list[str]:
    """Return config names, with a row's name in place of its targets where all of them are included."""
    configs, chosen = [catalog.configs[name] for name in names], set(names)
    whole = {c.row for c in configs if c.row and all(target.name in chosen for target in catalog.names[c.row])}
    return list(dict.fromkeys(config.row if config.row in whole else config.name for config in configs))


def _link(check: ChangelogCheck) -> str:
    if check.links.repository:
        return f"{check.links.repository}/pull/{check.pull.number or PLACEHOLDER}"
    if check.pull.number:
        raise BadInput("no old entry or git remote shows which repository to link to. Give --repo OWNER/NAME.")
    return PLACEHOLDER
