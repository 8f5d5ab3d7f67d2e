"""Steering a role's Triton launches: options that belong to another card, and the choices of its autotuners."""

import importlib.util
import traceback
from collections.abc import Callable, Generator
from functools import wraps
from typing import Any

_AMD_OPTIONS = frozenset({"waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint"})
"""They tune the code for an AMD card, and do not change what it computes. Triton refuses them on any other."""
_UNUSABLE = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


def is_unusable(error: BaseException) -> bool:
    """Return whether an error is one for which Triton's autotuner passes over a configuration."""
    while type(error).__name__ not in _UNUSABLE and error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    return type(error).__name__ in _UNUSABLE or any(frame.name.endswith("static_assert") for frame in frames)


class TritonLaunches:
    """Watches every Triton launch of this process."""

    def __init__(self) -> None:
        self.launched = False
        self.ignored_options: set[str] = set()
        self.false_assumptions: set[str] = set()
        self.tuned: dict[str, str] = {}
        """The configuration that each autotuner chose last, by its kernel's name."""
        self._choice: int | None = None
        self._choices = 0
        self._held: list[str] = []

    def watch(self, arch: str) -> None:
        """Start watching, for the rest of this process's life."""
        if not importlib.util.find_spec("triton"):
            return
        from triton.runtime import Autotuner, JITFunction
        from triton.runtime.interpreter import InterpretedFunction

        Autotuner.run = self._steering(Autotuner.run)
        foreign = frozenset[str]() if arch.startswith("gfx") else _AMD_OPTIONS
        JITFunction.run = self._without_options(foreign, JITFunction.run)
        InterpretedFunction.run = self._without_options(frozenset(), InterpretedFunction.run)

    def forget(self) -> None:
        self.launched, self.tuned = False, {}
        self.ignored_options, self.false_assumptions = set(), set()

    def each_choice(self) -> Generator[list[str], None, None]:
        """Hold every autotuner to its first configuration, then to its second, and so on.

        Make one call in each turn. The list that is yielded then describes the configurations that the call used.
        """
        self._choices = 1 if self.tuned else 0
        try:
            self._choice = 0
            while self._choice < self._choices:
                self._held = []
                yield self._held
                self._choice += 1
        finally:
            self._choice = None

    def _without_options(self, foreign: frozenset[str], run: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(run)
        def launch(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
            self.launched = True
            for option in foreign.intersection(keywords):
                if option not in function.arg_names:
                    del keywords[option]
                    self.ignored_options.add(option)
            return run(function, *arguments, **keywords)

        return launch

    def _steering(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(run)
        def launch(tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if len(every := tuner.configs) < 2:
                return run(tuner, *arguments, **keywords)
            if self._choice is not None:
                tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
                configs = tuner.prune_configs(keywords)
                self._choices = max(self._choices, len(configs))
                tuner.configs = [config := configs[self._choice % len(configs)]]
                self._held.append(_described(config))
                try:
                    return run(tuner, *arguments, **keywords)
                except Exception as error:
                    if not is_unusable(error):
                        raise
                    self._held.pop()
                finally:
                    tuner.configs = every
            result = run(tuner, *arguments, **keywords)
            self.tuned[tuner.base_fn.__name__] = _described(tuner.best_config)
            return result

        return launch


def _described(config: Any) -> str:
    settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())


LAUNCHES = TritonLaunches()
