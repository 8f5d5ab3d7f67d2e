"""Running the HIP compiler on one source file."""

import re
from pathlib import Path

from parity.errors import CannotRun
from parity.host import process
from parity.host.console import step

_MOST_ERRORS = 5
_ERROR = re.compile(r"(?m)^(?:(\S.*?):(\d+):\d+: |\S+: )?(?:fatal )?error: (.*)")
_HEADERS = {
    r"(c10|ATen)/(hip|cuda)/": "a ROCm build of torch has",
    r"(hip|roc|thrust|ck|miopen|rccl|hsa|amd_comgr)\w*[/.]": "ROCm has",
    r"cuda|cublas|cub/": "only CUDA has (hipify the source first)",
    r"(torch|c10|ATen|pybind11)/": "torch has",
    r"Python\.h|pyconfig\.h": "Python's development package has",
    r"[a-z_]+$": "the C++ standard library has",
}
"""Who supplies a header, by how its name starts. Any other missing header is the source's own fault."""


def build(command: list[str], source: Path, output: Path, seconds: float | None) -> list[str]:
    """Run a compiler's command on a source, and return the source's errors.

    Raise CannotRun if the fault is this machine's, as when it lacks one of ROCm's headers.
    """
    log, command = output.with_suffix(".log"), [*command, str(source.absolute()), "-o", str(output)]
    with step(f"compiling {source.name}"):
        child = process.Child(["/bin/sh", "-c", 'exec "$@" >"$0" 2>&1', str(log), *command], Path.cwd())
        try:
            status = child.wait(seconds)
        finally:
            child.stop()
    if status is None:
        return [f"the compiler did not finish within {seconds:g} s"]
    if status:
        return _errors(log.read_text(errors="replace"), source) or [f"clang {process.describe_exit(status)}"]
    return []


def _errors(log: str, source: Path) -> list[str]:
    if refusal := re.search(r"(?m)^clang\S*: error: (?!.*(?:command failed|local memory))(.*)", log):
        raise CannotRun(f"clang cannot compile HIP here: {refusal[1]}")
    if missing := re.search(r"fatal error: '(.+)' file not found", log):
        for pattern, supplier in _HEADERS.items():
            if re.match(pattern, missing[1]):
                raise CannotRun(
                    f"{source.name} needs the header {missing[1]}, which {supplier}. It was not found here. Compile in "
                    "a ROCm image, or name the folder that holds it with --include."
                )
    found = (f"{Path(file).name}, line {line}: {text}" if file else text for file, line, text in _ERROR.findall(log))
    return list(dict.fromkeys(found))[:_MOST_ERRORS]
