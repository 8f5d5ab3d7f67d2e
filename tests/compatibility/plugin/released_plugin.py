"""Two engines of another package, which take from parity only what its manual shows.

Never change what this file takes from parity: it stands for the plug-ins that users have already written.
"""

import json

from parity.engines import Engine, Identity, Job, Output, Request, Served, ServerEngine
from parity.errors import BadInput, CannotRun, EngineFailure
from testkit.faulty_engine import Model

ERRORS = {
    "bad-input": BadInput("the plug-in refuses its options."),
    "cannot-run": CannotRun("the plug-in has no device."),
}


class InProcess(Engine):
    def __init__(self, job: Job):
        super().__init__(job)
        self.options = job.target.options

    def start(self):
        if error := ERRORS.get(self.options.get("error")):
            raise error
        self.model = Model(self.job.workspace.root / self.job.pin.path, self.options.get("fault"))

    def stop(self):
        self.model = None

    def decode(self, requests: list[Request]):
        if self.options.get("error") == "failure":
            raise EngineFailure("crash", "the plug-in's kernel did not launch")
        prompts = [{"ids": each.ids, "max_new_tokens": each.max_new_tokens} for each in requests]
        outputs = self.model.generate(prompts, self.job.top_k, self.job.eos_ids)
        return [Output.of(each["ids"], each["logprobs"], self.job.top_k) for each in outputs]

    def identity(self):
        return Identity("numpy", runtime={"plugin": "1.0"})


class OverHttp(ServerEngine):
    route = "/decode"

    def describe(self):
        about = self.ask(dict, "/about")
        return Served({"version": about["version"]}, source=about["model"], device="cpu")

    def body(self, request, salt):
        prompt = {"ids": request.ids, "max_new_tokens": request.max_new_tokens}
        return {"prompts": [prompt], "top_k": self.job.top_k, "eos_ids": self.job.eos_ids}

    def output(self, request, reply):
        [output] = json.loads(reply)
        return Output.of(output["ids"], output["logprobs"], self.job.top_k)

    def tokenize_body(self, text):
        return {"text": text}
