"""A user's repository, and parity called in it as a user would call it."""

import contextlib
import io
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from parity.cli import execute

CHECKOUT = Path(__file__).parents[1]


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def result(self):
        [result] = self.json["results"]
        return result


class Project:
    def __init__(self, root):
        self.root = Path(root)

    @classmethod
    def new(cls, top, folder=""):
        """A new git repository with a workspace, at its top or in `folder`."""
        project = cls(Path(top, folder))
        project.root.mkdir(parents=True, exist_ok=True)
        cls(top).git("init", "-q", "-b", "main")
        project.parity("init", expect=0)
        return project

    def copy(self, root):
        shutil.copytree(self.root, root, symlinks=True)
        return Project(root)

    def parity(self, *args, expect=None):
        """In this process, so that torch is imported only once."""
        out, err = io.StringIO(), io.StringIO()
        with contextlib.chdir(self.root), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = execute([str(arg) for arg in args])
        done = Done(status, out.getvalue(), err.getvalue())
        assert expect in (None, status), f"parity {args} exited with {status}:\n{done.text}"
        return done

    def spawn(self, *args, **options):
        """In a process of its own."""
        argv = [sys.executable, "-m", "parity", "-C", self.root, *map(str, args)]
        return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)

    def git(self, *args):
        done = subprocess.run(["git", *map(str, args)], cwd=self.root, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def commit(self, message="Change something"):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def read(self, path):
        return (self.root / path).read_text()

    def write(self, path, content):
        (file := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def replace(self, path, old, new):
        assert old in self.read(path)
        self.write(path, self.read(path).replace(old, new, 1))

    def files(self, *folders):
        """The bytes of every file below some folders, to show that a command changed nothing."""
        paths = (path for folder in folders for path in (self.root / folder).rglob("*") if path.is_file())
        return {path.relative_to(self.root).as_posix(): path.read_bytes() for path in paths}

    def set_target(self, row, name, **fields):
        """Add a target, or change some of its fields."""
        document = tomlkit.parse(self.read(path := f"models/{row}.toml"))
        old = (
            document["targets"][name].unwrap()
            if name in document["targets"]
            else {"backend": "cpu", "dtype": "float32"}
        )
        document["targets"][name] = old | fields
        self.write(path, tomlkit.dumps(document))

    def remove_target(self, row, name):
        document = tomlkit.parse(self.read(path := f"models/{row}.toml"))
        del document["targets"][name]
        self.write(path, tomlkit.dumps(document))

    def oracle(self, row):
        return json.loads(self.read(f"goldens/{row}/oracle.json"))

    def oracle_ids(self, row):
        return [[token for token, _ in prompt["output"]] for prompt in self.oracle(row)["prompts"]]

    def receipt(self, name):
        return self.parity("show", name, "--json", expect=0).json

    def status(self, row, target=None):
        [found] = self.parity("status", row, "--json").json["rows"]
        return (
            next(each["status"] for each in found["targets"] if each["target"] == target) if target else found["status"]
        )

    def findings(self, row):
        return self.parity("status", row, "--json").json["rows"][0]["findings"]
