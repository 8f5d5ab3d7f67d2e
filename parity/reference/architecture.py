"""Finding the parts of a decoder, under the names that transformers' architectures give them."""

from dataclasses import dataclass
from typing import Any

from torch import nn

_KINDS = {
    "attention": ("self_attn", "attention", "attn", "self_attention", "linear_attn", "mixer", "conv", "mamba"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2", "shared_mlp"),
}
_PROJECTIONS = ("o_proj", "out_proj", "dense", "c_proj", "down_proj", "dense_4h_to_h", "fc_out", "fc2", "w2")


@dataclass(frozen=True, slots=True)
class Block:
    """One layer's attention or MLP."""

    layer: int
    kind: str
    module: Any

    @property
    def name(self) -> str:
        return f"layers.{self.layer}.{self.kind}"

    @property
    def projection(self) -> Any:
        """The product that writes the block's output. A mixture of experts has no single one."""
        return _child(self.module, _PROJECTIONS)


def _child(module: Any, names: tuple[str, ...]) -> Any:
    children = dict(module.named_children())
    return next((children[name] for name in names if name in children), None)


def layers(model: Any) -> list[Any]:
    """Return the model's decoder layers."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = (each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList))
    return next((list(stack) for stack in stacks if len(stack) == depth), [])


def independent_layers(model: Any) -> int:
    """Return how many of the first layers pass on only their output, and no keys or values for later layers."""
    return 0 if getattr(model.config.get_text_config(), "num_kv_shared_layers", None) else len(layers(model))


def blocks(model: Any) -> list[Block]:
    """Return every attention and MLP block, in the order in which they run."""
    return [
        Block(number, kind, module)
        for number, layer in enumerate(layers(model))
        for kind, names in _KINDS.items()
        if (module := _child(layer, names)) is not None
    ]


def epsilons(model: Any) -> list[tuple[Any, str]]:
    """Return each norm, with the name of its epsilon attribute."""
    norms = [module for module in model.get_decoder().modules() if "Norm" in type(module).__name__]
    return [(norm, name) for norm in norms for name in ("variance_epsilon", "eps") if getattr(norm, name, None)]


def frequencies(model: Any) -> list[tuple[Any, str]]:
    """Return each table of RoPE frequencies, as its module and its attribute name."""
    return [
        (module, name)
        for module in model.get_decoder().modules()
        for name, _ in module.named_buffers(recurse=False)
        if name.endswith("inv_freq")
    ]


def attention_scales(model: Any) -> list[tuple[Any, str]]:
    modules = [block.module for block in blocks(model) if block.kind == "attention"]
    return [(each, "scaling") for each in modules if isinstance(getattr(each, "scaling", None), float)]


def activations(model: Any) -> list[Any]:
    names = ("act_fn", "act", "activation_fn")
    return [act for layer in layers(model) for each in layer.modules() if (act := _child(each, names)) is not None]


def linear_modules(model: Any) -> list[Any]:
    """Return the linear modules inside the layers, but not a subclass that does more, such as a router."""
    modules = [module for layer in layers(model) for module in layer.modules()]
    return [module for module in modules if type(module).forward is nn.Linear.forward or is_transposed(module)]


def is_transposed(product: Any) -> bool:
    """Return whether a linear module stores its weight as [inputs, outputs], as GPT-2's do."""
    return type(product).__name__ == "Conv1D"


def head_counts(model: Any) -> tuple[int, int]:
    """Return the numbers of query heads and of key-value heads."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    return heads, getattr(config, "num_key_value_heads", None) or heads


def first_tensor(output: Any) -> Any:
    """Return a module's hidden states, which it gives either alone or first in a tuple."""
    return output[0] if isinstance(output, tuple) else output


def with_tensor(output: Any, tensor: Any) -> Any:
    """Return a module's output with other hidden states."""
    return (tensor, *output[1:]) if isinstance(output, tuple) else tensor
