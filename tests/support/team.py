"""A project with signers and a `file` target, whose dump stands in for an engine that is easy to break and mend."""

import json
import subprocess
import tomllib

from safetensors.numpy import load_file

from testkit.faulty_engine import Model
from testkit.project import Project

ROW = "tiny"
TARGET = "dump"


def make_key(folder, name):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", name, "-f", folder / name], check=True)
    return folder / name


class Team(Project):
    def __init__(self, root, keys):
        super().__init__(root)
        self.keys = keys

    def at(self, root):
        return Team(root, self.keys)

    def add_signer(self, name, key=None):
        self.parity("signer", "add", f"{name}@example.org", f"{self.keys[key or name]}.pub", expect=0)

    def dump(self, wrong_at=None, by=1, ids=None):
        """Write the oracle's IDs, or a text whose first prompt takes a lesser candidate once and goes on from there."""
        ids = ids or self.oracle_ids(ROW)
        if wrong_at is not None:
            [floats] = self.root.glob(f"goldens/{ROW}/oracle-*.safetensors")
            start, oracle = [*ids[0][:wrong_at], int(load_file(floats)["top_ids"][wrong_at, by])], self.oracle(ROW)
            rest = {"ids": oracle["prompts"][0]["prompt_ids"] + start, "max_new_tokens": len(ids[0])}
            model = Model(self.root / tomllib.loads(self.read(f"models/{ROW}.toml"))["model"]["path"])
            ids[0] = (start + model.generate([rest], 1, oracle["eos_ids"])[0]["ids"])[: len(ids[0])]
        self.write("out/ids.json", json.dumps(ids))

    def run(self, *flags, expect=None, target=TARGET):
        return self.parity("run", ROW, "--target", target, "--json", *flags, expect=expect).result

    def fail(self, wrong_at=2):
        self.dump(wrong_at)
        return self.run(expect=1)["finding"]

    def signed(self, *args, by="owner", expect=0):
        """Run a command that signs, and give the ID that it prints or, where it is refused, its message."""
        done = self.parity(*args, "--key", self.keys[by], "--json", expect=expect)
        return done.json["id"] if expect == 0 else done.err

    def diagnose(self, finding, cause, *flags, **options):
        return self.signed("diagnose", finding, "--cause", cause, "--summary", "What went wrong", *flags, **options)

    def revise(self, *flags, **options):
        return self.signed("revise", "--reason", "Why", *flags, **options)

    def propose(self, *flags, **options):
        return self.signed("golden", "propose", ROW, "--reason", "Why", *flags, **options)

    def approve(self, subject, by="reviewer", **options):
        return self.signed("review", subject, "--approve", by=by, **options)

    def reject(self, subject, by="reviewer", **options):
        return self.signed("review", subject, "--reject", by=by, **options)

    def reviewed(self, cause, wrong_at=2):
        """A finding with an approved diagnosis."""
        self.approve(self.diagnose(finding := self.fail(wrong_at), cause))
        return finding

    def guard(self, base="main"):
        """The rules that are broken."""
        done = self.parity("guard", "--base", base, "--json")
        assert done.status == (0 if done.json.get("ok") else 1), done.text
        return sorted({violation["rule"] for violation in done.json["violations"]})

    def land(self, branch="change"):
        """Merge this branch into main once the guard allows it, and go on in a new one.

        A finding with no approved diagnosis lands by itself, after the change that caused it.
        """
        self.commit()
        if (broken := self.guard()) == ["new-finding"]:
            self.land_without_findings()
            broken = self.guard()
        assert broken == []
        self.git("branch", "-f", "main", "HEAD")
        self.git("checkout", "-q", "-B", branch)

    def land_without_findings(self):
        """Put this branch's other changes on main, as a break that nobody noticed, and merge main back."""
        branch, head = self.git("branch", "--show-current"), self.commit()
        self.git("checkout", "-q", "main")
        self.git("restore", "--source", head, "--staged", "--worktree", "--", ".")
        self.git("restore", "--source", "main", "--staged", "--worktree", "--", "findings", ":!findings/revisions")
        self.commit()
        self.git("checkout", "-q", branch)
        self.git("merge", "-q", "--no-edit", "main")

    def clone(self, root, *flags):
        """A checkout of what is committed, such as CI makes and throws away."""
        self.git("clone", "-q", *flags, self.root.as_uri(), root)
        return self.at(root)
