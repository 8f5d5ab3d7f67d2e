"""Running a command in an image, through docker or podman."""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from parity.errors import CannotRun
from parity.store.host import process
from parity.store.host.console import note, step

ENGINE_VARIABLE = "PARITY_CONTAINER_ENGINE"
AMD_DEVICES = (Path("/dev/kfd"), Path("/dev/dri"))


@dataclass(frozen=True, slots=True)
class Mount:
    source: Path
    target: Path
    writable: bool = False

    def __str__(self) -> str:
        """Return the value of `--mount`. It is a line of CSV, so a comma in a path needs quotes."""
        fields = ["type=bind", f"source={self.source}", f"target={self.target}", *["readonly"] * (not self.writable)]
        return ",".join('"' + each.replace('"', '""') + '"' if {",", '"'} & set(each) else each for each in fields)


@dataclass(frozen=True, slots=True)
class Containers:
    """The container engine's command-line client."""

    program: str

    @classmethod
    def find(cls) -> Self:
        """Return the installed engine, or else docker, so that a command can be printed for another machine."""
        return cls(os.environ.get(ENGINE_VARIABLE) or next(filter(shutil.which, ("docker", "podman")), "docker"))

    def command(
        self, name: str, backend: str, mounts: Iterable[Mount], variables: Iterable[str], *, host_network: bool
    ) -> list[str]:
        """Return the `run` command up to the image's name.

        A variable without `=` is passed by name, which keeps its value out of `ps`.
        """
        podman = "podman" in Path(self.program).name
        flags = ["--userns=keep-id"] if podman else [f"--user={os.getuid()}:{os.getgid()}"]
        if backend == "rocm":
            flags += [*(f"--device={device}" for device in AMD_DEVICES), "--security-opt=seccomp=unconfined"]
            flags += [f"--group-add={group}" for group in (["keep-groups"] if podman else _device_groups())]
            # AITER always writes to this folder, which in an image that has used AITER belongs to root.
            flags.append("--tmpfs=/tmp/aiter_configs:rw,mode=1777")
        elif backend == "cuda":
            flags.append("--device=nvidia.com/gpu=all" if podman else "--gpus=all")
        flags += ["--network=host"] if host_network else []
        flags += [*(f"--mount={mount}" for mount in mounts), *(f"--env={variable}" for variable in variables)]
        return [self.program, "run", "--rm", "--init", f"--name={name}", "--shm-size=8g", *flags]

    def prepare(self, image: str, backend: str) -> None:
        """Make sure that the device is here, and that the engine holds an image with this very digest."""
        if not shutil.which(self.program):
            raise CannotRun(f"--runtime needs docker or podman, and {self.program} is not installed.")
        if backend == "rocm" and (absent := [device for device in AMD_DEVICES if not device.exists()]):
            raise CannotRun(f"no rocm device: {absent[0]} does not exist.")
        if (digests := self._digests(image)) is None:
            note(f"pulling {image}")
            with step("pulling the image"):
                pulled = process.run([self.program, "pull", image])
            if pulled.returncode:
                reason = pulled.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise CannotRun(f"{self.program} cannot pull {image}: {reason[:300]}")
            digests = self._digests(image)
        if image.rpartition("@")[2] not in (digests or ()):
            raise CannotRun(f"{self.program} does not confirm the digest of {image}. Remove the image and pull again.")

    def _digests(self, image: str) -> list[str] | None:
        done = process.run([self.program, "image", "inspect", "--format", "{{json .RepoDigests}}", image])
        if done.returncode:
            return None
        with suppress(ValueError, TypeError):
            return [str(each).rpartition("@")[2] for each in json.loads(done.stdout)]
        return []

    def remove(self, name: str) -> None:
        """Remove a container. Killing the client alone would leave it running."""
        process.run([self.program, "rm", "--force", name])


def _device_groups() -> list[int]:
    """Return the numbers of the groups that own the AMD devices. Their names may mean others in the image."""
    nodes = [node for device in AMD_DEVICES for node in (device.glob("*") if device.is_dir() else [device])]
    return sorted({node.stat().st_gid for node in nodes if node.exists() and not node.is_dir()})
