"""Describing this machine's CPU, GPU drivers and environment, without importing torch."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

# Exact names only: a pattern such as HF_* would one day catch a token.
RECORDED_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "DNNL_MAX_CPU_ISA",
    "HIPBLASLT_ALLOW_TF32",
    "HIP_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "MKL_NUM_THREADS",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "PYTORCH_TUNABLEOP_ENABLED",
    "ROCR_VISIBLE_DEVICES",
    "SGLANG_USE_AITER",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_HIPBLASLT",
    "VLLM_ATTENTION_BACKEND",
    "VLLM_BATCH_INVARIANT",
    "VLLM_ROCM_USE_AITER",
)


DEVICE_NODES = {"cuda": "/dev/nvidiactl", "rocm": "/dev/kfd"}


def has_device(backend: str) -> bool:
    """Return whether this machine has a driver for the backend. torch may still be unable to use it."""
    if backend == "cpu" or Path(DEVICE_NODES[backend]).exists():
        return True
    # Under WSL one node serves both makers, and only NVIDIA's driver brings libcuda.
    return Path("/dev/dxg").exists() and (backend == "cuda") == Path("/usr/lib/wsl/lib/libcuda.so").exists()


def environment() -> dict[str, str]:
    """Return the environment variables that are set and can change a numerical result."""
    return {name: os.environ[name] for name in RECORDED_VARIABLES if name in os.environ}


@cache
def _cpu_info() -> dict[str, str]:
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        first = file.read(8192).split("\n\n")[0]
        return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
    return {}


def cpu_name() -> str:
    return _cpu_info().get("model name") or platform.machine()


def cpu_platform(capability: str | None = None) -> str:
    """Return a name for the instruction set, which decides how 16-bit results are rounded.

    Pass torch's CPU capability as `capability` if torch does the work.
    """
    flags = set(_cpu_info().get("flags", "").split())
    level = (capability or ("avx512" if "avx512f" in flags else "avx2" if "avx2" in flags else "default")).lower()
    # oneDNN, which multiplies torch's 16-bit matrices, has a ceiling of its own.
    ceiling = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA")) if capability else None
    matrix = (ceiling or ("amx" if "amx_bf16" in flags else "bf16" if "avx512_bf16" in flags else level)).lower()
    return slug("-".join(dict.fromkeys([platform.machine(), level, matrix])))


def slug(text: str) -> str:
    """Turn text into a platform's name, which must be usable in a file name."""
    return re.sub(r"[^a-z0-9_.]+", "-", text.lower()).strip("-.")[:64] or "unknown"
