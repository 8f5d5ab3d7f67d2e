"""The models, prompts and engines of the corpus. Even seeds are the half to tune on, and odd ones are held out."""

import random
from dataclasses import dataclass, field
from itertools import product

from benchmarks.fault_architectures import SETS as ARCHITECTURE_FAULTS
from benchmarks.faults import SETS as NUMPY_FAULTS
from testkit.architectures import TEXT_MODELS
from testkit.models import PYTHIA, SMOLLM2

TRAINED = {
    "pythia": PYTHIA,
    "gpt2": "openai-community/gpt2",
    "smollm2": SMOLLM2,
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
SMALL_LLAMA = "small-llama"
"""A random model of six layers that the NumPy engine and llama-server can both run."""
_SHAPES = ("basic", "few", "short", "one", "basic", "many", "short", "preamble")
_SIXTEEN_BIT = ("bfloat16", "float16")
_GENERAL_FAULTS = (
    "theta:1.3",
    "theta:0.5",
    "epsilon:1e-2",
    "scores:1.1",
    "integers:4",
    "integers:6",
    "fp8-no-scale",
    "tensor:layers.1.self_attn.o_proj.weight:times:1.1",
    "tensor:layers.0.mlp.down_proj.weight:times:0.9",
)
_WITHOUT_GENERAL_FAULTS = ("mamba2", "nemotron-h", "llama4", "granite-hybrid", "gemma4", "gpt-oss")
_LONG_FAULTS = [each[:3] for name in ("design", "held-out-long") for each in ARCHITECTURE_FAULTS[name]]
_SHORT_FAULTS = [each[:3] for each in ARCHITECTURE_FAULTS["held-out"]]
_CAUSES = {"theta": "rope-theta", "epsilon": "norm-epsilon", "scores": "attention-scale", "tensor": "layer"}


@dataclass(frozen=True)
class Run:
    engine: str
    dtype: str
    attention: str = "usual"
    fault: str = ""
    cause: str = ""
    """The causes that `explain` may give for the fault."""
    writes: bool = False
    """Whether it also writes a text of its own, to be judged from the IDs alone."""


@dataclass(frozen=True)
class World:
    """One oracle, and the runs that are judged against it."""

    model: str
    seed: int
    shape: str
    runs: list[Run] = field(default_factory=list)

    @property
    def name(self):
        return f"{self.model}-{self.seed}-{self.shape}"


def _correct(seed, dtypes=("float32", *_SIXTEEN_BIT)):
    """Return transformers in each dtype and attention. One bfloat16 run and one float16 run also write a text."""
    attentions = ("usual", "eager", "fused")
    writer = attentions[seed // 2 % 3]
    return [
        Run("transformers", dtype, attention, writes=dtype != "float32" and attention == writer)
        for dtype, attention in product(dtypes, attentions)
        if (dtype, attention) != ("float32", "fused")
    ]


def _general(faults, dtype="bfloat16", writes=True):
    return [
        Run("transformers", dtype, "usual", fault, _CAUSES.get(fault.split(":")[0], "precision"), writes)
        for fault in faults
    ]


def _tiny(seed):
    for number, model in enumerate(TEXT_MODELS):
        draw = random.Random(f"{model} {seed}")
        shape = _SHAPES[(number + seed // 2) % len(_SHAPES)]
        runs = _correct(seed + 2 * number)
        if model not in _WITHOUT_GENERAL_FAULTS:
            runs += _general(draw.sample(_GENERAL_FAULTS, 2), writes=shape == "many")
        if shape == "basic":
            own = [each for each in _SHORT_FAULTS if each[0] == model]
            runs += [Run("transformers", "bfloat16", "usual", fault, cause) for _, fault, cause in own]
        yield World(model, seed, shape, runs)


def _built_in(seed):
    """The faults that need a model's own windows and switch-overs, on the cases that `parity add` gives it."""
    for model in dict.fromkeys(each[0] for each in _LONG_FAULTS):
        own = [Run("transformers", "bfloat16", "usual", *each[1:]) for each in _LONG_FAULTS if each[0] == model]
        correct = [Run("transformers", "bfloat16"), Run("transformers", "float16", "fused")]
        yield World(model, seed, "built-in", correct + own)


def _in_six_layers(fault):
    """Move a fault of SmolLM2's into the small Llama."""
    name, *arguments = fault.split(":")
    if name in ("block", "head", "drop"):
        arguments[0] = str(int(arguments[0]) % 6)
    elif name == "scores" and arguments[1:]:
        arguments[1] = str(int(arguments[1]) % 6)
    return ":".join([name, *arguments]).replace(":512:576", ":128:160").replace("head:0:4", "head:0:3")


def _llama_server(writes=False):
    return [Run("llama-cpp", "float16", attention, writes=writes) for attention in ("flash", "plain")]


def _small_llama(seed):
    faults = [each for name in ("measured", "reported", "others") for each in NUMPY_FAULTS[name].items()]
    runs = [Run("numpy", dtype) for dtype in ("float32", "bfloat16")] + _llama_server() + _correct(seed)
    for number, (fault, cause) in enumerate(faults):
        if number % 3 == seed // 2 % 3:
            runs.append(Run("numpy", "bfloat16", "usual", _in_six_layers(fault), cause.split()[0]))
    return World(SMALL_LLAMA, seed, "long", runs)


def _trained(half):
    for number, shape in enumerate(("basic", "short", "few", "one", "preamble", "many")):
        faults = _general(("theta:1.3", "theta:0.5", "scores:1.1")) if number % 5 < 2 else []
        yield World("pythia", 2 * number + half, shape, _correct(2 * number) + faults)
    yield World("gpt2", half, "short", _correct(2 * half))
    slight = ("theta:1.3", "theta:0.85", "epsilon:1e-3", "scores:1.02", "integers:8", "fp8-no-scale")
    blocks = ("tensor:layers.17.self_attn.o_proj.weight:times:1.05", "tensor:layers.4.mlp.down_proj.weight:times:0.95")
    correct = [Run("transformers", "bfloat16", each) for each in ("usual", "eager", "fused")]
    runs = [*correct, Run("transformers", "float16"), *_llama_server(), *_general(slight + blocks, writes=False)]
    yield World("smollm2", half, "long", runs)
    writer = Run("transformers", "bfloat16", ("usual", "eager")[half], writes=True)
    yield World("smollm2", 2 + half, "many", [writer, *_general(("theta:1.3", "epsilon:1e-3"))])
    yield World("granite", half, "short", correct + _general(("theta:1.3", "scores:1.1"), writes=False))


def worlds(half, seeds, first=0):
    """Yield one half's worlds: `half` is 0 or 1, and each tiny architecture gets so many `seeds` from `first` on."""
    for number in range(first, first + seeds):
        yield from _tiny(2 * number + half)
        yield _small_llama(2 * number + half)
    yield from _built_in(2 * first + half)
    if not first:
        yield from _trained(half)
