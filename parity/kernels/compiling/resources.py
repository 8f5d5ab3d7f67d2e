"""Reading a kernel's use of registers and memory from its compiled code. A missing figure is an error, never a zero."""

import re
import tempfile
from collections import Counter
from typing import Any

import triton

from parity.errors import CannotRun
from parity.host import process
from parity.schema.compiled import Compiled


def describe(case: str, kernel: Any) -> Compiled:
    code, metadata = kernel.asm, kernel.metadata
    if "amdgcn" in code:
        text = code["amdgcn"]
        registers = _largest_match(r"\.vgpr_count:\s*(\d+)", text)
        spills = _largest_match(r"\.vgpr_spill_count:\s*(\d+)", text) + _largest_match(
            r"\.sgpr_spill_count:\s*(\d+)", text
        )
        matrix = re.findall(r"^\s*(v_s?mfmac?_\w+)", text, re.MULTILINE)
    else:
        usage = _usage(code["cubin"])
        registers, spills = _largest_match(r"\bREG:(\d+)", usage), _largest_match(r"\bSTACK:(\d+)", usage) // 4
        matrix = re.findall(r"\b(wgmma\.mma_async|mma\.sync)(?:\.\w+)*?(\.m\d+n\d+k\d+)", code["ptx"])
        matrix = [name.partition(".")[0] + shape for name, shape in matrix]
    names = kernel.src.fn.arg_names
    constants = {names[path[0]]: _plain(value) for path, value in kernel.src.constants.items()}
    settings = constants | {"num_warps": metadata.num_warps, "num_stages": metadata.num_stages}
    has_dot = re.search(r"\btt\.dot", code["ttir"]) is not None
    return Compiled(case, kernel.name, settings, registers, spills, metadata.shared, dict(Counter(matrix)), has_dot)


def _plain(value: Any) -> Any:
    value = getattr(value, "value", value)
    return value if isinstance(value, bool | int | None) else str(value)[:40]


def _usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return process.run([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]).stdout.decode()


def _largest_match(pattern: str, text: str) -> int:
    if not (found := re.findall(pattern, text)):
        raise CannotRun(f"parity cannot read the register counts in the code of Triton {triton.__version__}.")
    return max(map(int, found))
