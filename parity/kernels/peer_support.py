"""What a task's peers import: torch.compile at its fastest, and kernels from a checkout of another project."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from parity.errors import CannotRun
from parity.kernels.harness.loading import Kernel, load_module

_MAX_SHAPES = 1024


def autotuned(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` compiled as one graph, and autotuned for each shape.

    By default torch stops compiling after eight shapes and runs the rest eagerly, which would flatter the candidate.
    """
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = _MAX_SHAPES
    # parity's timer captures the CUDA graph, so torch must not make its own.
    return torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)


def prepared(**preparations: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Kernel], Kernel]:
    """Give a peer's `run` these inputs in its own layout, made outside the timed calls, as when weights are loaded.

    Each function keeps its input's shape and type. A candidate or a baseline always gets the contract's layout.
    """

    def mark(run: Kernel) -> Kernel:
        vars(run)["preparations"] = preparations
        return run

    return mark


def from_checkout(variable: str, path: str) -> ModuleType:
    """Load the file at `path` inside the folder that an environment variable names, or raise CannotRun."""
    if not (folder := os.environ.get(variable)):
        raise CannotRun(f"set {variable} to a checkout that holds {path}.")
    file = Path(folder, path).absolute()
    if not file.is_file():
        raise CannotRun(f"there is no file {file}. Check {variable}.")
    return load_module(file)
