"""Replay the changelog check over a project's history, to count its alarms and its misses.

Run it as `python benchmarks/changelog_history.py CLONE [REF]` on a clone of InferenceX. Each commit that changed the
changelog is checked against its parent, with the pull request's number from its subject. Every image mismatch is
printed, so that it can be judged. For misses, the config of each entry that names its tag is then given another tag.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from parity.changelog.check import ChangelogCheck
from parity.changelog.claims import ImageCheck
from parity.changelog.configs import Base, Catalog, read_masters
from parity.changelog.document import Document
from parity.changelog.entries import read_entries
from parity.changelog.images import Image
from parity.changelog.links import PullRequest
from parity.errors import BadInput
from parity.store.host.git import Repository

CHANGELOG = "perf-changelog.yaml"
MASTERS = [f"{folder}configs/{vendor}-master.yaml" for folder in ("", ".github/") for vendor in ("amd", "nvidia")]
HOME = "https://github.com/SemiAnalysisAI/InferenceX"


@lru_cache(maxsize=8)
def document(clone: Repository, path: str, blob: str) -> Document:
    return Document(clone.contents([blob])[blob], path)


@lru_cache(maxsize=2)
def catalog(documents: tuple[Document, ...]) -> Catalog:
    return read_masters(documents)


def files(clone: Repository, commit: str) -> tuple[Document, Catalog]:
    found = {path: document(clone, path, blob.id) for path, blob in clone.blobs(commit, [CHANGELOG, *MASTERS]).items()}
    return found.pop(CHANGELOG, Document(b"", CHANGELOG)), catalog(tuple(found.values()))


def planted(check: ChangelogCheck) -> Iterator[str]:
    """What the check says of each right entry once its one image has another tag."""
    for entry in check.new:
        configs = list(check.catalog.covered(key.value for key in entry.keys).values())
        if len({config.image for config in configs}) != 1:
            continue
        image = Image.parse(configs[0].image)
        named = re.compile(rf"(?<![\w.-]){re.escape(image.tag)}(?![\w-]|\.\w)")
        if not re.search(r"\d", image.tag) or not any(named.search(text.value) for text in entry.description):
            continue
        if any(ImageCheck(check.document, check.catalog).problems(entry, configs)):
            continue
        tag = re.sub(r"\d", lambda digit: str((int(digit[0]) + 1) % 10), image.tag)
        moved = Catalog()
        for config in configs:
            moved.add(replace(config, image=f"{image.repository}:{tag}"))
        codes = {
            problem.code for problem in ImageCheck(check.document, moved).problems(entry, [*moved.configs.values()])
        }
        yield "error" if "image-mismatch" in codes else "warning" if codes else "missed"


def main(folder: str, ref: str = "HEAD") -> None:
    clone, commits, plants = Repository(Path(folder), ""), Counter[str](), Counter[str]()
    log = clone.fields("log", "-z", "--first-parent", "--reverse", "--format=%h %s", ref, "--", CHANGELOG)
    for line in log:
        commit, numbers = line.split()[0], re.findall(r"\(#(\d+)\)", line)
        try:
            old, was = files(clone, f"{commit}^")
            now, configs = files(clone, commit)
            pull = PullRequest(int(numbers[-1]) if numbers else None, HOME)
            check = ChangelogCheck(now, configs, Base(read_entries(old), catalog=was), pull)
        except BadInput:
            commits["(it or its parent is not valid YAML)"] += 1
            continue
        problems = check.problems()
        commits.update({problem.code for problem in problems})
        plants.update(planted(check))
        for problem in problems:
            if problem.code == "image-mismatch":
                print(commit, problem.message)
    print(f"\nOf {len(log)} commits:")
    for code, count in commits.most_common():
        print(f"{count:6} {code}")
    print(f"\nOf {plants.total()} planted mismatches:")
    for result, count in plants.most_common():
        print(f"{count:6} {result}")


if __name__ == "__main__":
    main(*sys.argv[1:])
