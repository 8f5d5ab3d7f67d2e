"""Allowing for AWQ and SmoothQuant, which divide one tensor's outputs by scales and multiply the next ones' inputs.

The model's function is unchanged only if both sides moved alike. So scales are read from the tensor that produces a
channel, and count only where the tensors that consume it bear them out. A scale that one side alone has stays an error.
"""

import re
from functools import cached_property

import torch
from torch import Tensor

from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.experts import FUSED, FusedLayout, fused_name, single_names

_ATTENTION_INPUTS = r"(self_attn|linear_attn|attn|attention)\.(q|k|v|qkv|q_a)_proj|.*\.(kv_a_proj_with_mqa|in_proj_\w+)"
_MLP_INPUTS = r"(mlp|block_sparse_moe|feed_forward)\.(.*\.)?(gate_proj|up_proj|gate_up_proj|w1|w3|\w*gate|router)"
_NORMS = {
    "input_layernorm": _ATTENTION_INPUTS,
    "pre_feedforward_layernorm": _MLP_INPUTS,
    "post_attention_layernorm": _MLP_INPUTS,  # it feeds the MLP only in a layer that lacks the norm above
    "q_a_layernorm": "q_b_proj",
    "kv_a_layernorm": "kv_b_proj",
}
"""The modules that read each norm's output, as a pattern of their names within the norm's parent."""
_PROJECTIONS = {
    "v_proj": "o_proj",
    "qkv_proj": "o_proj",
    "up_proj": "down_proj",
    "gate_up_proj": "down_proj",
    "w3": "w2",
}
"""The sibling that reads each projection's outputs. In a fused projection, it reads the last of them."""
_WITNESSES = 3
"""How many of a norm's consumers are read to confirm its scales. Each of them is still compared under those scales."""
_NOISE_ROOM = 1.1
"""A norm's scales may be too slight to show in rounded weights, so they need only fit about as well as none do."""


class Rescaling:
    """The pin's tensors, with each channel's scale moved as the quantized model has moved it."""

    def __init__(self, original: Checkpoint, dequantized: Checkpoint) -> None:
        self.original, self.dequantized = original, dequantized
        self._scales: dict[str, Tensor | None] = {}
        self._offsets: dict[str, float] = {}

    def expected(self, name: str) -> Tensor:
        """Return what one of the pin's tensors would be in the quantized model if nothing had been rounded."""
        if FUSED.fullmatch(name):
            layout = FusedLayout.of(self.original, name.rpartition(".")[0])
            return layout.fuse(name, self.original.shape(name)[0], self.expected)
        module, _, kind = name.rpartition(".")
        values = self._with_input_scales(name)
        if kind not in ("weight", "bias") or (scales := self._output_scales(module)) is None:
            return values
        offset = self._offsets.get(name, 0.0)
        return (values + offset) / scales.reshape(-1, *[1] * (values.ndim - 1)) - offset

    @cached_property
    def _names(self) -> set[str]:
        """The names of the tensors that both models have in the same shape, with each expert apart."""
        names: set[str] = set()
        for name in self.original.files.keys() & self.dequantized.files.keys():
            if (shape := self.original.shape(name)) == self.dequantized.shape(name):
                names.update(*single_names(name, shape[0]) if FUSED.fullmatch(name) else [[name]])
        return names

    @cached_property
    def _consumers(self) -> dict[str, list[str]]:
        """The weights that read each module's outputs."""
        found: dict[str, list[str]] = {}
        weights = sorted(name for name in self._names if name.endswith(".weight"))
        for name in weights:
            module = name.removesuffix(".weight")
            parent, _, leaf = module.rpartition(".")
            if leaf == "post_attention_layernorm" and f"{parent}.pre_feedforward_layernorm.weight" in self._names:
                continue
            if leaf in _NORMS:
                pattern = re.compile(rf"{re.escape(parent)}\.({_NORMS[leaf]})\.weight")
                found[module] = list(filter(pattern.fullmatch, weights))
            elif (consumer := f"{parent}.{_PROJECTIONS.get(leaf)}.weight") in self._names:
                found[module] = [consumer]
        return found

    @cached_property
    def _producers(self) -> dict[str, str]:
        return {name: module for module, names in self._consumers.items() for name in names}

    def _read(self, checkpoint: Checkpoint, name: str) -> Tensor:
        if name in checkpoint.files or not (fused := fused_name(name)):
            return checkpoint.read(name).float()
        layout = FusedLayout.of(self.original, fused.rpartition(".")[0])
        # safetensors maps the file, so only this expert's part is read.
        return layout.split(fused, checkpoint.read(fused))[name].float()

    def _with_input_scales(self, name: str) -> Tensor:
        values, producer = self._read(self.original, name), self._producers.get(name)
        if producer is None or (scales := self._output_scales(producer)) is None:
            return values
        return values * self._as_inputs(producer, scales, values.shape[1])

    def _output_scales(self, module: str) -> Tensor | None:
        """Return what each of a module's outputs was divided by, or None if they were left alone."""
        if module not in self._scales:
            find = self._norm_scales if module.rpartition(".")[2] in _NORMS else self._projection_scales
            self._scales[module] = find(module) if self._consumers.get(module) else None
        return self._scales[module]

    def _norm_scales(self, module: str) -> Tensor | None:
        name = f"{module}.weight"
        before, after = self._read(self.original, name), self._read(self.dequantized, name)
        if torch.equal(before, after):
            return None
        unmoved = self._misfit(module, torch.ones_like(before))
        fits = []
        for offset in (0.0, 1.0):  # Gemma's norms multiply with 1 + weight
            scales = _usable((before + offset) / (after + offset))
            misfit = self._misfit(module, scales)
            # One wrong channel would be lost in the sum, so each must not fit far better where it was.
            fits.append((float(misfit.sum()), offset, scales.where(misfit <= 4 * unmoved, 1.0)))
        least, offset, scales = min(fits, key=lambda fit: fit[0])
        self._offsets[name] = offset
        return scales if least <= _NOISE_ROOM * float(unmoved.sum()) else None

    def _projection_scales(self, module: str) -> Tensor | None:
        before, after = self._with_input_scales(f"{module}.weight"), self._read(self.dequantized, f"{module}.weight")
        scales = _usable(before.norm(dim=1) / after.norm(dim=1))
        if (bias := f"{module}.bias") in self._names:  # a bias is not rounded, so it gives the scale more exactly
            exact = self._read(self.original, bias) / self._read(self.dequantized, bias)
            scales = exact.where((exact / scales - 1).abs() < 0.25, scales)
        consumer = self._read(self.original, self._consumers[module][0])
        if (count := self._channels(module, consumer.shape[1])) > len(scales):
            return None
        scales[:-count] = 1.0
        fits = self._misfit(module, scales).sum() < self._misfit(module, torch.ones_like(scales)).sum()
        return scales if fits else None

    def _misfit(self, module: str, scales: Tensor) -> Tensor:
        """Return the squared error of each input of a module's consumers, if its outputs were divided by `scales`."""
        errors = []
        for name in self._consumers[module][:_WITNESSES]:
            before, after = self._read(self.original, name), self._read(self.dequantized, name)
            moved = before * self._as_inputs(module, scales, before.shape[1])
            if self._consumers.get(name.removesuffix(".weight")):  # its own rows may have been rescaled too
                moved, after = (torch.nn.functional.normalize(each, dim=1) for each in (moved, after))
            errors.append((after - moved).square().sum(dim=0) / after.square().sum().clamp(min=1e-30))
        return torch.stack(errors).sum(dim=0)

    def _channels(self, module: str, inputs: int) -> int:
        """Return how many of a module's outputs feed its consumer's `inputs`. Query heads may share a value head."""
        if not module.endswith("v_proj"):
            return inputs
        config = self.original.config.get_text_config()
        heads: int = config.num_attention_heads
        return inputs * (getattr(config, "num_key_value_heads", None) or heads) // heads

    def _as_inputs(self, module: str, scales: Tensor, inputs: int) -> Tensor:
        if (count := self._channels(module, inputs)) == inputs:
            return scales[-count:]
        head_size = inputs // self.original.config.get_text_config().num_attention_heads
        return scales[-count:].reshape(-1, head_size).repeat_interleave(inputs // count, dim=0).flatten()


def _usable(scales: Tensor) -> Tensor:
    return scales.where(scales.isfinite() & (scales > 0), 1.0)
