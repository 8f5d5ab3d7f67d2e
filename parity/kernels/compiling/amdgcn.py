"""Reading each kernel's use of registers and memory from AMD assembly, as clang and FlyDSL write it."""

import re
from collections import Counter
from typing import Any

import yaml

from parity.errors import CannotRun
from parity.kernels.compiling.protocol import Compiled, Language

_METADATA = re.compile(r"(?ms)^\s*\.amdgpu_metadata\n(.*?)^\s*\.end_amdgpu_metadata")
_FUNCTION = re.compile(r"(?ms)^\s*\.type\s+(\S+),@function$(.*?)^\.Lfunc_end\d+:")
_REFERENCE = re.compile(r"([\w.$]+)@(?:gotpc)?rel(?:32@lo|64)")
_MATRIX = re.compile(r"(?m)^\s*(v_s?mfmac?_\w+)")


def kernels_in(assembly: str, case: str, language: Language) -> list[Compiled]:
    """Return every kernel of an assembly file. A missing figure is an error, never a zero."""
    bodies = dict(_FUNCTION.findall(assembly))
    defined = set(re.findall(r"(?m)^\s*\.(?:type|comm)\s+([^\s,]+),", assembly))
    try:
        listed = [each for text in _METADATA.findall(assembly) for each in yaml.safe_load(text)["amdhsa.kernels"]]
        return [_kernel(each, _code_of(each[".name"], bodies, defined), case, language) for each in listed]
    except (KeyError, TypeError, yaml.YAMLError):
        raise CannotRun(f"parity cannot read the register counts in this {language} compiler's assembly.") from None


def _code_of(kernel: str, bodies: dict[str, str], defined: set[str]) -> str:
    """Return the code of a kernel and of every function that it calls."""
    reached = [kernel]
    for name in reached:
        for other in dict.fromkeys(_REFERENCE.findall(bodies[name])):
            if other not in defined:
                raise CannotRun(f"{kernel} uses {other}, which the file does not define, so its needs are not known.")
            if other in bodies and other not in reached:
                reached.append(other)
    return "\n".join(bodies[name] for name in reached)


def _kernel(metadata: dict[str, Any], code: str, case: str, language: Language) -> Compiled:
    return Compiled(
        case,
        metadata[".name"],
        {"num_warps": -(-metadata[".max_flat_workgroup_size"] // metadata[".wavefront_size"])},
        registers=metadata[".vgpr_count"],
        spills=metadata[".vgpr_spill_count"] + metadata[".sgpr_spill_count"],
        shared=metadata[".group_segment_fixed_size"],
        matrix=dict(Counter(_MATRIX.findall(code))),
        has_dot=False,
        language=language,
        scratch=metadata[".private_segment_fixed_size"],
    )
