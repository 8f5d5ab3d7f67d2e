"""Finding the code that a patch has put into a model, which of it runs, and which of its calls it passes over."""

import ast
import dis
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

_ORDINARY = frozenset({"torch", "transformers", *sys.stdlib_module_names}) - {"ctypes"}
"""The packages whose functions are no kernel of a patch."""
_MISSING = object()
_INTERPRETER = "triton/runtime/interpreter.py"


@dataclass(frozen=True, slots=True)
class CallSite:
    name: str
    target: Any
    was_made: bool
    is_launch: bool
    """Whether it has the form `kernel[grid](...)`."""


class FunctionTrace:
    """Which instructions of one function ran, and what its names meant."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._ran: set[int] = set()
        self._raised: set[int] = set()
        self._names: dict[str, Any] = {}

    def follow(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Serve as a frame's trace function."""
        if event == "opcode":
            self._ran.add(frame.f_lasti)
        elif event == "exception":
            self._raised.add(frame.f_lasti)
        elif event == "return" and not self._names:
            self._names = {**frame.f_builtins, **frame.f_globals, **frame.f_locals}
        return self.follow

    def passed_over(self, replaced: set[CodeType]) -> list[str]:
        """Return the calls that may be the patch's kernel, and that never ran or that raised an error.

        `replaced` holds the model's own `forward` functions. Where one of them ran, plain torch may be the kernel too.
        """
        sites = list(self._sites())
        made = [site.target for site in sites if site.was_made]
        if any(site.was_made and site.is_launch and _is_own(site.target) for site in sites):
            return []  # A launcher has launched one of its kernels, and these shapes needed no other.
        fell_back = any(target is super or code_of(target) in replaced for target in made)
        missed = (site for site in sites if not site.was_made)
        return [site.name for site in missed if _is_own(site.target) or (fell_back and _is_torch_function(site.target))]

    def _sites(self) -> Iterator[CallSite]:
        file = self._code.co_filename
        linecache.checkcache(file)
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        calls = {(node.end_lineno, node.end_col_offset): node for node in nodes if isinstance(node, ast.Call)}
        for instruction, following in pairwise(dis.get_instructions(self._code)):
            if instruction.opname == "IMPORT_NAME" and instruction.offset in self._raised:
                yield CallSite(f"{instruction.argval} in {Path(file).name}", None, False, False)
            at = instruction.positions
            call = calls.get((at.end_lineno, at.end_col_offset)) if at and "CALL" in instruction.opname else None
            if call and instruction.opname != "PRECALL" and not _takes_only_literals(call):
                name = f"{ast.unparse(call.func)} in {Path(file).name}, line {call.lineno}"
                raised = self._raised.intersection(range(instruction.offset, following.offset))
                was_made = instruction.offset in self._ran and not raised
                yield CallSite(name, self._value(call.func), was_made, isinstance(call.func, ast.Subscript))

    def _value(self, node: ast.expr) -> Any:
        """Return what an expression such as `self.kernel[grid]` calls, None if nothing is there, or else _MISSING."""
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        if isinstance(node, ast.Subscript):
            kernel = self._value(node.value)
            return kernel if callable(kernel) else _MISSING
        if isinstance(node, ast.Attribute):
            if ast.unparse(node.value) == "super()":
                return super
            owner = self._value(node.value)
            # An argument or a tensor may well be None, as a bias is. Anything else was probably not imported.
            may_be_none = ast.unparse(node.value) in self._code.co_varnames or hasattr(torch.Tensor, node.attr)
            return _MISSING if owner is _MISSING or (owner is None and may_be_none) else getattr(owner, node.attr, None)
        return _MISSING


def code_of(function: Any) -> CodeType | None:
    """Return the Python code that a call runs first, unless it is a kernel's launch or compiled."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function.forward if isinstance(function, torch.nn.Module) else function, "__code__", None)


def _takes_only_literals(call: ast.Call) -> bool:
    """Return whether a call, such as that of a warning, gets no tensor and so can be no kernel."""
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return all(isinstance(argument, ast.Constant | ast.JoinedStr) for argument in arguments)


def _is_own(target: Any) -> bool:
    """Return whether a callable is the user's or another library's. None stands for one that could not be imported."""
    while isinstance(target, partial):
        target = target.func
    if target is _MISSING or (isinstance(target, type) and issubclass(target, BaseException)):
        return False
    if target is None or isinstance(target, torch._library.custom_ops.CustomOpDef):
        return True
    if isinstance(target, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return not str(target).startswith("aten.")
    owner = getattr(target, "__self__", None)
    named = owner if isinstance(owner, type) else target
    return (getattr(named, "__module__", None) or type(named).__module__).partition(".")[0] not in _ORDINARY


def _is_torch_function(target: Any) -> bool:
    is_method = not isinstance(getattr(target, "__self__", None), ModuleType | None)
    return not is_method and str(getattr(target, "__module__", "")).startswith("torch")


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
