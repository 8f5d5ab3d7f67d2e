"""Finding the code that a patch has put into a model, and watching which of it runs."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from parity.kernels.patches.fallbacks import FunctionTrace, code_of

_INTERPRETER = "triton/runtime/interpreter.py"


def entry_points(model: Any) -> set[CodeType]:
    """Return the Python functions in the places where a patch can make a model call its code.

    Those are each module's `forward` and hooks, its parameters' classes, and the attention function.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    found = [ALL_ATTENTION_FUNCTIONS.get(model.config._attn_implementation)]
    for module in model.modules():
        # transformers reads a container's members itself, and never calls the container.
        if type(module).forward is not torch.nn.Module.forward or "forward" in vars(module):
            found += [module.forward, *module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    found += [type(weight).__torch_dispatch__ for weight in model.parameters()]
    return {code for code in map(_code_of, found) if code}


def library_functions(model: Any) -> set[CodeType]:
    """Return the functions that a model may call by name: those of its own source files and of `nn.functional`."""
    files = {type(module).__module__ for module in model.modules()}
    modules = [torch.nn.functional, *(sys.modules[name] for name in files if name.startswith("transformers"))]
    values = (value for module in modules for value in vars(module).values() if inspect.isfunction(value))
    return {value.__code__ for value in values}


def _code_of(function: Any) -> CodeType | None:
    while isinstance(function, partial):
        function = function.func
    return code_of(function) or (code_of(function.__call__) if callable(function) else None)


def name_of(code: CodeType) -> str:
    return f"{Path(code.co_filename).name}:{code.co_qualname.replace('<locals>.', '')}"


class CallRecorder:
    """Collects the Python functions that are called while it is recording."""

    def __init__(self, is_followed: Callable[[str], bool] = lambda file: False) -> None:
        self._is_followed = is_followed
        self.traces: dict[int, FunctionTrace] = {}
        """For each function in a file that is followed, which of its calls were made."""
        self._seen: dict[int, CodeType] = {}
        """By identity, since a code object computes its hash anew each time."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        seen, before = self._seen, sys.gettrace()

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            code = frame.f_code
            if id(code) not in seen:
                seen[id(code)] = code
                if self._is_followed(code.co_filename) and code.co_name != "<module>":
                    self.traces[id(code)] = FunctionTrace(code)
            if id(code) not in self.traces:
                return None
            frame.f_trace = self.traces[id(code)].follow
            frame.f_trace_opcodes = True
            return frame.f_trace

        # Python 3.12 reports instructions only if some frame has asked for them before tracing starts.
        sys._getframe().f_trace_opcodes = True
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    @property
    def called(self) -> set[CodeType]:
        """Without the bodies of modules, comprehensions and the like. A lambda counts as a function."""
        return {code for code in self._seen.values() if code.co_name == "<lambda>" or code.co_name[0] != "<"}

    @property
    def files(self) -> set[str]:
        return {code.co_filename for code in self._seen.values()}

    @property
    def saw_interpreter(self) -> bool:
        return any(file.endswith(_INTERPRETER) for file in self.files)
