"""The engines whose traces make up the corpus. All but llama-server run in this process."""

from contextlib import nullcontext

import torch

from parity.engines import Engine, Identity, Output
from parity.reference.hf.decoding import decode_batch, split
from parity.reference.widening import Float32Accumulation
from testkit.planted import Planted
from testkit.ported_engine import Port


class Transformers(Engine):
    """transformers with a real cache and, if the options name one, a fault of `testkit.ported_engine`.

    The attention `fused` stands in for an engine with fused kernels, whose rounding errors are not the reference's.
    """

    steers = True

    def start(self):
        options, dtype = self.job.target.options, self.job.target.dtype
        attention = options.get("attention")
        self.port = Port(options["folder"], dtype).load(options.get("fault", ""))
        if attention == "eager":
            self.port.model.set_attn_implementation("eager")
        if attention == "fused":
            _round_between_modules(self.port.model, getattr(torch, dtype))

    @torch.no_grad()
    def decode(self, requests):
        self.port.batch_size = len(requests)
        with Float32Accumulation() if self.job.target.dtype == "float16" else nullcontext():
            if self.port.prefill != self.port._whole_prefill:
                return [self._one_by_one(request) for request in requests]
            model, job = self.port.model, self.job
            return [each for batch in split(requests, None) for each in decode_batch(model, batch, job.eos_ids, 10)]

    def _one_by_one(self, request):
        logits, cache = self.port.prefill(list(request.ids))
        ids, candidates = [], []
        for token in request.path:
            best = logits.float().log_softmax(-1).topk(10)
            ids.append(int(best.indices[0]))
            candidates.append(list(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
            logits = self.port.step([token], cache)
        return Output.of(ids, candidates, 10)

    def identity(self):
        return Identity("cpu")


def _round_between_modules(model, dtype):
    """Compute in float32 on weights of `dtype`, and round each module's output on a grid that is shifted a little."""

    def rounded(scale, _module, _inputs, output):
        is_float = isinstance(output, torch.Tensor) and output.is_floating_point()
        return (output * scale).to(dtype).float() / scale if is_float else output

    draw, head = torch.Generator().manual_seed(0), model.get_output_embeddings()
    # Rounding the logits on two grids in a row would bend them as a wrong scale does.
    for module in [each for each in model.float().get_decoder().modules() if each is not head]:
        scale = 1 + float(torch.rand((), generator=draw))
        module.register_forward_hook(lambda *seen, scale=scale: rounded(scale, *seen))
    head.register_forward_hook(lambda *seen: rounded(1, *seen))


class NumPy(Engine):
    """The engine of `testkit.planted`, which shares no code with transformers."""

    def start(self):
        options = self.job.target.options
        self.model = Planted(options["folder"], self.job.target.dtype, options.get("fault"))

    def decode(self, requests):
        prompts = [{"ids": each.ids, "max_new_tokens": each.max_new_tokens} for each in requests]
        outputs = self.model.generate(prompts, 10, self.job.eos_ids)
        return [Output.of(each["ids"], each["logprobs"], 10) for each in outputs]

    def identity(self):
        return Identity("cpu")
