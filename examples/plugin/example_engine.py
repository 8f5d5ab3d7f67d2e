"""A complete plug-in engine. Install it with `pip install ./examples/plugin`, and set `engine = "example"`."""

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from parity.engines import CannotRun, Engine, EngineSettings, Evidence, Identity, Output, Request, weights_folder


class ExampleSettings(EngineSettings):
    """The keys that a target may set for this engine. parity checks their names and types."""

    prefill_chunk: int = 512


class ExampleEngine(Engine):
    settings_type = ExampleSettings

    def start(self) -> None:
        self.evidence = Evidence(self.job)
        self.evidence.runtime["torch"] = str(torch.__version__)
        if self.job.target.backend != "cpu":
            raise CannotRun("the example engine runs only on a CPU.")
        folder, dtype = weights_folder(self.job), getattr(torch, self.job.target.dtype)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.evidence.named(folder, proven=True)

    def decode(self, requests: list[Request]) -> list[Output]:
        return [self.generate(request) for request in requests]

    @torch.inference_mode()
    def generate(self, request: Request) -> Output:
        ids, logprobs = [], []
        feed, cache = request.ids, DynamicCache()
        while len(ids) < request.max_new_tokens:
            for chunk in torch.tensor([feed]).split(self.config.prefill_chunk, dim=1):
                logits = self.model(chunk, past_key_values=cache, logits_to_keep=1).logits[0, -1]
            best = logits.double().log_softmax(-1).topk(self.job.top_k)
            ids.append(int(logits.argmax()))
            logprobs.append(list(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
            if ids[-1] in self.job.eos_ids:
                break
            feed = ids[-1:]
        return Output.of(ids, logprobs, self.job.top_k)

    def identity(self) -> Identity:
        return self.evidence.identity()
