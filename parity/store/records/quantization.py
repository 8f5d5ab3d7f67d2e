"""What is recorded of a target's quantized weights."""

from typing import Literal

from parity.store.records.codec import Record, Sha256

CacheType = Literal["q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "fp8", "fp8_e4m3", "fp8_e5m2"]
"""The types of a quantized KV cache, under the names that llama.cpp, vLLM and SGLang give them."""

UNFAITHFUL = "unfaithful-"
"""The start of the code of each problem that the quantized files themselves have. The rest of it names the cause."""


class TensorLoss(Record):
    name: str
    stored_as: str
    error: float
    """The norm of the tensor's difference from the pin's, over the norm of the pin's."""


class Quality(Record):
    """What quantization costs, against the original model. It is reported, and never fails a run."""

    method: str
    kl: float
    """The mean KL divergence of the quantized model from the original over the whole vocabulary, in nats."""
    top1: float
    """The share of positions at which both choose the same token."""
    positions: int
    tensors: list[TensorLoss] = []
    """Those that lost most, worst first."""


class Quantization(Record):
    """What a quantized target's golden was made for."""

    files: dict[str, Sha256]
    """The quantized files. There are none where the engine loads the pinned ones."""
    dtype: str
    quality: Quality
    kv_cache: CacheType | None = None
    on_load: str | None = None
