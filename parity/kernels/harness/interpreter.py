"""Makes Triton's interpreter compute what a GPU does.

It keeps bfloat16 and FP8 as unsigned integers. As shipped, it multiplies and adds those integers, and its casts neither
round to nearest even nor keep NaN. Here all of that goes through torch.
"""

import dataclasses
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from parity.errors import CannotRun, brief
from parity.kernels.harness.launches import LAUNCHES

_NARROW = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def _is_narrow(value: Any) -> bool:
    return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar.name in _NARROW


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    bits = torch.from_numpy(np.array(value.data))
    return interpreter.TensorHandle(bits.view(_NARROW[value.dtype.scalar.name]).float().numpy(), tl.float32)


def _converted(value: Any, kind: Any) -> Any:
    data = _widened(value).data
    if kind.name not in _NARROW:
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(kind)), kind)
    dtype, values = _NARROW[kind.name], torch.from_numpy(np.array(data, np.float32))
    if dtype.itemsize == 2:
        return interpreter.TensorHandle(values.to(dtype).view(torch.uint16).numpy(), kind)
    # A GPU saturates on the way to FP8.
    largest = torch.finfo(dtype).max
    return interpreter.TensorHandle(values.clamp(-largest, largest).to(dtype).view(torch.uint8).numpy(), kind)


def _cast(original: Callable[..., Any]) -> Callable[..., Any]:
    def cast(self: Any, value: Any, kind: Any, *rounding: Any) -> Any:
        toward_zero = any(getattr(mode, "name", "") == "RTZ" for mode in rounding)
        if toward_zero or not (_is_narrow(value) or kind.scalar.name in _NARROW):
            return original(self, value, kind, *rounding)
        return _converted(value, kind.scalar)

    return cast


def _arithmetic(original: Callable[..., Any]) -> Callable[..., Any]:
    def operate(self: Any, first: Any, *rest: Any) -> Any:
        if not _is_narrow(first):
            return original(self, first, *rest)
        result = original(self, _widened(first), *map(_widened, rest))
        return result if result.data.dtype == bool else _converted(result, first.dtype.scalar)

    return operate


def _summing(original: Callable[..., Any]) -> Callable[..., Any]:
    def add_up(self: Any, values: Any) -> Any:
        if not _is_narrow(values.handle):
            return original(self, values)
        sums = original(self, self.to_tensor(_widened(values.handle).data, tl.float32))
        return [each.to(values.dtype) for each in sums] if isinstance(sums, list) else sums.to(values.dtype)

    return add_up


def patch_interpreter() -> None:
    """Patch the interpreter, and raise CannotRun unless it then computes a known product exactly."""
    try:
        _patch()
        agrees = _control_is_exact()
    except Exception as error:
        raise CannotRun(
            f"parity cannot drive the interpreter of Triton {triton.__version__} ({brief(error)})."
        ) from None
    if not agrees:
        raise CannotRun(f"the interpreter of Triton {triton.__version__} computes a known product wrongly.")


def _patch() -> None:
    builder = interpreter.InterpreterBuilder
    # Each integer sum is otherwise done again in 64 bits, for an assertion that is off. That doubles the time.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=options.debug)
    builder.cast_impl, builder.create_fp_to_fp = _cast(builder.cast_impl), _cast(builder.create_fp_to_fp)
    for name in ("unary_op", "binary_op", "create_fma"):
        setattr(builder, name, _arithmetic(getattr(builder, name)))
    interpreter.ReduceOps.sum = _summing(interpreter.ReduceOps.sum)
    interpreter.ScanOps.cumsum = _summing(interpreter.ScanOps.cumsum)
    builder.get_bf16 = lambda self, value: _converted(self.get_fp32(value), tl.bfloat16)
    dot, patch_tensor = builder.create_dot, interpreter._patch_lang_tensor

    def widened_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return dot(self, _widened(a), _widened(b), *rest)

    def patched_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.create_dot, interpreter._patch_lang_tensor = widened_dot, patched_tensor
    builder.create_assume = _assume
    # These are placeholders for the compiler to fill in. Called as they are, each would return None.
    for name, _ in inspect.getmembers(libdevice, inspect.isfunction):
        setattr(libdevice, name, _unsupported)


def _unsupported(*_: Any, **__: Any) -> None:
    raise NotImplementedError("libdevice is not supported in interpreter mode")


def _assume(builder: Any, condition: Any) -> None:
    """Note a false assumption and go on, as a GPU does. The interpreter would stop."""
    if not np.all(getattr(condition, "data", condition)):
        callers = traceback.walk_stack(sys._getframe(1))
        frame, line = next(each for each in callers if not each[0].f_globals["__name__"].startswith("triton."))
        LAUNCHES.false_assumptions.add(f"{Path(frame.f_code.co_filename).name}, line {line}")


def _control(a: Any, out: Any, steps: Any) -> None:
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    for _ in range(steps):
        values = tl.load(a + at)
        rounded = values.to(tl.float32).to(tl.float8e4nv).to(tl.bfloat16)
        sums = tl.sum(values, 1).to(tl.bfloat16)[:, None].to(tl.float32) + tl.cumsum(values, 1).to(tl.bfloat16)
        tl.store(out + at, tl.dot(values + values, rounded) + sums)


def _control_is_exact() -> bool:
    """Return whether a product with exact sums comes out right. The patches depend on Triton's internals."""
    a = (torch.arange(256.0) - 100).view(16, 16).bfloat16()
    out = torch.empty_like(a)
    triton.jit(_control)[(1,)](a, out, 2)
    sums = a.float().sum(1, keepdim=True).bfloat16().float() + a.float().cumsum(1).bfloat16()
    return torch.equal(out, (2 * a.float() @ a.to(torch.float8_e4m3fn).float() + sums).bfloat16())
