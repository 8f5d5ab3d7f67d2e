"""The engines that come with parity. A new one is one module and one line here.

These are entry points like any plug-in's, listed in the code so that a checkout works without being installed.
"""

BUILT_IN = {
    "transformers": "parity.reference.hf.engine:TransformersEngine",
    "command": "parity.engines.command:CommandEngine",
    "llama-cpp": "parity.engines.servers.llama_cpp:LlamaCppEngine",
    "vllm": "parity.engines.servers.vllm:VllmEngine",
    "sglang": "parity.engines.servers.sglang:SglangEngine",
    "ollama": "parity.engines.servers.ollama:OllamaEngine",
    "openai": "parity.engines.servers.openai:OpenAiEngine",
    "file": "parity.engines.file:FileEngine",
}

PATCHED = "parity.kernels.patches.engine:PatchedEngine"
"""What runs a transformers target that has a `patch`."""
