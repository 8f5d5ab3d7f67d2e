"""parity installed outside its checkout, and used in an empty repository."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from testkit.project import CHECKOUT, Project


def call(*argv, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, argv)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_parity_works_in_an_empty_repository(tmp_path, tiny_model, origin):
    source = Project(tmp_path / "source")
    for folder in ("parity", "specs", "models"):
        shutil.copytree(
            CHECKOUT / folder, source.root / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, source.root)
    pip, alone = (sys.executable, "-m", "pip", "--disable-pip-version-check"), ("--no-deps", "--no-build-isolation")
    if origin == "wheel":
        call(*pip, "wheel", *alone, "--wheel-dir", tmp_path, source.root)
        requirement = next(tmp_path.glob("parity-*.whl"))
    else:
        source.git("init", "-q")
        source.commit()
        requirement = f"git+{source.root.as_uri()}"
    # The new environment borrows this one's dependencies, but not its link to the checkout.
    # A copied interpreter would not find the shared libraries of a conda environment.
    venv.create(home := tmp_path / "environment", symlinks=True)
    next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(home / "bin/python", "-m", "pip", "install", *alone, "--ignore-installed", requirement)
    shutil.rmtree(source.root)
    user, parity = Project(tmp_path / "my engine é"), home / "bin/parity"
    user.write("prompts.txt", "Hello\n")
    user.git("init", "-q")
    assert call(home / "bin/python", "-c", "import parity; print(parity.__file__)", cwd=user.root).startswith(str(home))

    call(parity, "init", "--ci", "github", cwd=user.root)
    call(parity, "add", "mine", "--model", tiny_model, "--prompts", "prompts.txt", "--tokens", 4, cwd=user.root)
    call(parity, "run", "mine", "--backend", "cpu", cwd=user.root)
    call(parity, "report", "--html", "report.html", cwd=user.root)

    assert "passing on 1 of 6 targets" in user.read("report.html")
