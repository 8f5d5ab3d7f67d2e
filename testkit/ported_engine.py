"""An engine for any architecture that decodes with transformers and a real cache, with faults that ports have had.

It runs in the caller's process, as the engine `ported` once `ENTRY` is among the built-in ones. None of it shares code
with the changes that parity tries on its reference: these alter a loaded model's config, weights and cache for good.
"""

import json
from dataclasses import dataclass

import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForCausalLM, DynamicCache

from parity.engines import Engine, Identity, Output
from parity.reference.hf.decoding import cache_argument

ENTRY = {"ported": f"{__name__}:PortedEngine"}
BLOCK = 16


@dataclass
class Port:
    """A loaded model. Each public method below plants the fault of its name, and takes its arguments as text."""

    folder: str
    dtype: str

    def __post_init__(self):
        self.config = AutoConfig.from_pretrained(self.folder)
        self.text = self.config.get_text_config()
        self.steps, self.batch_size, self.blocks = [], 1, {}
        self.prefill, self.new_cache = self._whole_prefill, lambda: DynamicCache(config=self.model.config)

    def load(self, fault):
        for each in filter(None, fault.split("+")):
            name, *arguments = each.split(":")
            self.steps.append(getattr(self, name.replace("-", "_"))(*arguments))
        # A fault's method runs up to its `yield` before the model is loaded, and the rest afterwards.
        for step in self.steps:
            next(step)
        self.model = AutoModelForCausalLM.from_pretrained(
            self.folder, config=self.config, dtype=getattr(torch, self.dtype)
        ).requires_grad_(False)
        self.text = self.model.config.get_text_config()
        for step in self.steps:
            next(step, None)
        return self

    def _modules(self, attribute):
        return [module for module in self.model.modules() if hasattr(module, attribute)]

    def _tensors(self, ending):
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        found = [tensor for name, tensor in tensors if name.endswith(ending)]
        assert found, ending
        return found

    def _before_attention(self, alter):
        """Pass each attention's queries and keys, which RoPE has turned, through `alter`."""

        def attend(module, queries, keys, *rest, **named):
            return AttentionInterface()["sdpa"](module, *alter(module, queries, keys), *rest, **named)

        AttentionInterface.register("ported", attend)
        AttentionMaskInterface.register("ported", AttentionMaskInterface()["sdpa"])
        self.model.set_attn_implementation("ported")

    def _on_positions(self, alter):
        def hook(_, arguments, named):
            positions = named.pop("position_ids") if "position_ids" in named else arguments[1]
            return (arguments[0], alter(positions), *arguments[2:]), named

        self.model.get_decoder().rotary_emb.register_forward_pre_hook(hook, with_kwargs=True)

    def step(self, ids, cache):
        named = {cache_argument(self.model): cache}
        return self.model(torch.tensor([ids]), use_cache=True, logits_to_keep=1, **named).logits[0, -1]

    def _whole_prefill(self, ids):
        cache = self.new_cache()
        return self.step(ids, cache), cache

    def _cached_prefill(self, key_of, ids):
        """Reuse the keys and values of the first whole blocks that an earlier prompt has stored."""
        cache, done = self.new_cache(), 0
        while done + BLOCK < len(ids) and (stored := self.blocks.get(key_of(ids, done))):
            done += BLOCK
            for number, (keys, values) in enumerate(stored):
                cache.update(keys, values, number)
        logits = self.step(ids[done:], cache)
        for start in range(done, len(ids) - BLOCK, BLOCK):
            part = (..., slice(start, start + BLOCK), slice(None))
            self.blocks[key_of(ids, start)] = [(layer.keys[part], layer.values[part]) for layer in cache.layers]
        return logits, cache

    def window_plus_one(self):
        self.text.sliding_window += 1
        yield

    def decode_no_window(self):
        yield
        window = self.text.sliding_window

        def prefill(ids):
            self.text.sliding_window, cache = window, DynamicCache()
            logits = self.step(ids, cache)
            self.text.sliding_window = 2**30
            return logits, cache

        self.prefill = prefill

    def tf32_positions(self):
        yield
        self._on_positions(lambda positions: positions.to(torch.float16))

    def tf32_positions_batched(self):
        yield
        self._on_positions(lambda positions: positions.to(torch.float16) if self.batch_size > 1 else positions)

    def prefix_key_parent(self):
        """A cached block is looked up by its own tokens, and not by those before it."""
        self.prefill = lambda ids: self._cached_prefill(lambda ids, at: tuple(ids[at : at + BLOCK]), ids)
        yield

    def untied_head(self):
        yield
        head = self.model.get_output_embeddings()
        values = 0.02 * torch.randn(head.weight.shape, generator=torch.Generator().manual_seed(1))
        head.weight = torch.nn.Parameter(values.to(head.weight), requires_grad=False)

    def scaling_ignored(self):
        self.text.rope_parameters = {"rope_type": "default", "rope_theta": self.text.rope_parameters["rope_theta"]}
        yield

    def yarn_no_mscale(self):
        yield
        for attention in self._modules("kv_b_proj"):
            attention.scaling = (attention.qk_nope_head_dim + attention.qk_rope_head_dim) ** -0.5

    def moe_no_renorm(self):
        self.text.norm_topk_prob = False
        yield

    def qk_norm_after_rope(self):
        yield
        norms = {attention: (attention.q_norm, attention.k_norm) for attention in self._modules("k_norm")}
        for attention in norms:
            attention.q_norm = attention.k_norm = torch.nn.Identity()
        self._before_attention(lambda module, queries, keys: (norms[module][0](queries), norms[module][1](keys)))

    def setting(self, name, value):
        """A key of the config has another value, given as JSON."""
        setattr(self.text, name, json.loads(value))
        yield

    def rope(self, name, value, kind=None):
        settings = self.text.rope_parameters[kind] if kind else self.text.rope_parameters
        settings[name] = settings[value] if value in settings else json.loads(value)
        yield

    def theta(self, factor):
        """Every kind of layer has RoPE's theta multiplied."""
        settings = self.text.rope_parameters
        for each in [settings] if "rope_theta" in settings else settings.values():
            each["rope_theta"] *= float(factor)
        yield

    def epsilon(self, value):
        yield
        for name in ("variance_epsilon", "eps"):
            for norm in self._modules(name):
                setattr(norm, name, float(value))

    def scores(self, factor):
        yield
        for attention in self._modules("scaling"):
            attention.scaling *= float(factor)

    def attribute(self, name, value):
        yield
        for module in self._modules(name):
            setattr(module, name, json.loads(value))

    def tensor(self, ending, how, value="0"):
        """Each tensor whose name has this ending is multiplied by a value, or has it added, or is set to it."""
        yield
        for tensor in self._tensors(ending):
            {"times": tensor.mul_, "plus": tensor.add_, "all": tensor.fill_}[how](float(value))

    def transposed(self, ending):
        yield
        for tensor in self._tensors(ending):
            tensor.copy_(tensor.T.clone())

    def rolled(self, ending):
        """Each row of a tensor is that of its neighbour."""
        yield
        for tensor in self._tensors(ending):
            tensor.copy_(tensor.roll(1, 0))

    def fp8_no_scale(self):
        yield
        for tensor in self._tensors("_proj.weight"):
            tensor.copy_(tensor.to(torch.float8_e4m3fn))

    def integers(self, bits):
        """Each block of 32 weights is rounded to even steps between its least and its greatest, as in GGUF's Q4_1."""
        yield
        for blocks in (tensor.view(-1, 32) for tensor in self._tensors("_proj.weight")):
            least, greatest = blocks.aminmax(dim=1, keepdim=True)
            step = (greatest - least) / (2 ** int(bits) - 1)
            blocks.copy_(((blocks - least) / step).round() * step + least)

    def chunks(self, size, lost):
        """A prompt is prefilled in chunks, between which `recurrent_states`, `conv_states` or `positions` are lost."""
        yield
        offset = [0]
        if lost == "positions":
            self._on_positions(lambda positions: positions - offset[0])

        def prefill(ids):
            cache = self.new_cache()
            for offset[0] in range(0, len(ids), int(size)):
                _clear(cache, lost)
                logits = self.step(ids[offset[0] : offset[0] + int(size)], cache)
            offset[0] = 0
            return logits, cache

        self.prefill = prefill

    def decode_without(self, lost):
        """Prefill does not hand its `recurrent_states` or `conv_states` on."""

        def prefill(ids):
            logits, cache = self._whole_prefill(ids)
            return logits, _clear(cache, lost)

        self.prefill = prefill
        yield

    def stale_state(self):
        """A request begins with the state that the last one left. The model must have no attention."""
        yield
        cache = self.new_cache()
        self.prefill = lambda ids: (self.step(ids, cache), cache)


def _clear(cache, name):
    for states in (getattr(layer, name, {}) for layer in cache.layers):
        for state in states.values():
            if state is not None:
                state.zero_()
    return cache


class PortedEngine(Engine):
    """Its `options` are the model's `folder` and the `fault`, as in `window-plus-one`. A `+` joins two faults.

    The option `dtype` says what it computes in, if that is not what the target names.
    """

    def start(self):
        options = self.job.target.options
        self.port = Port(options["folder"], options.get("dtype", self.job.target.dtype)).load(options["fault"])

    @torch.no_grad()
    def decode(self, requests):
        self.port.batch_size = len(requests)
        return [self._output(request) for request in requests]

    def _output(self, request):
        (logits, cache), ids, candidates = self.port.prefill(list(request.ids)), [], []
        while True:
            best = logits.float().log_softmax(-1).topk(self.job.top_k)
            ids.append(int(best.indices[0]))
            candidates.append(list(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
            if len(ids) == request.max_new_tokens or ids[-1] in self.job.eos_ids:
                return Output.of(ids, candidates, self.job.top_k)
            logits = self.port.step(ids[-1:], cache)

    def identity(self):
        return Identity("cpu")
