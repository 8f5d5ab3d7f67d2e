"""Finding the parts of a decoder, under the names that transformers' architectures give them."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch import nn

Kind = Literal["mamba", "linear-attention", "convolution", "attention", "experts", "mlp"]
_MIXERS = ("self_attn", "attention", "attn", "self_attention", "linear_attn", "mixer", "conv", "mamba")
_MLPS = ("mlp", "feed_forward", "block_sparse_moe", "moe", "experts", "ffn", "fc2", "shared_mlp")
_PROJECTIONS = (
    *("o_proj", "out_proj", "dense", "c_proj"),
    *("down_proj", "dense_4h_to_h", "fc_out", "fc2", "w2", "output_linear"),
)


@dataclass(frozen=True, slots=True)
class Block:
    """A part of a layer that adds to the residual stream. Multi-head latent attention is of the kind `attention`."""

    layer: int
    kind: Kind
    module: Any
    norm_after: Any = None
    """The norm that the module's output passes through before it is added, as in Gemma and OLMo."""

    @property
    def name(self) -> str:
        return f"layers.{self.layer}.{self.kind}"

    @property
    def last_module(self) -> Any:
        """The module whose output is added to the residual stream."""
        return self.module if self.norm_after is None else self.norm_after

    @property
    def projection(self) -> Any:
        """The product that writes the module's output. A mixture of experts has no single one."""
        return child(self.module, _PROJECTIONS)


def child(module: Any, names: tuple[str, ...]) -> Any:
    """Return the first of a module's children that has one of these names, or None."""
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


def blocks(model: Any, kind: Kind | None = None) -> list[Block]:
    """Return every block, or those of one kind, in the order in which they run."""
    found = []
    for number, layer in enumerate(layers(model)):
        by_kind: dict[Kind, Any] = {}
        for name, module in layer.named_children():
            if name in (*_MIXERS, *_MLPS):
                by_kind.setdefault(_kind_of(name, module), module)
        kinds = [each for each in get_args(Kind) if each in by_kind and kind in (None, each)]
        found += [Block(number, each, by_kind[each], _norm_after(layer, each)) for each in kinds]
    return found


def _kind_of(name: str, module: Any) -> Kind:
    """Tell a block's kind from what it is made of, since Nemotron-H calls every block `mixer`."""
    class_name = type(module).__name__
    if name == "experts" or hasattr(module, "experts"):
        return "experts"
    if name in _MLPS or class_name.endswith("MLP"):
        return "mlp"
    if name == "linear_attn" or any(word in class_name for word in ("Delta", "Lightning", "LinearAttention")):
        return "linear-attention"
    if hasattr(module, "A_log"):
        return "mamba"
    return "convolution" if "Conv" in class_name else "attention"


def _norm_after(layer: Any, kind: Kind) -> Any:
    after_mlp = child(layer, ("post_feedforward_layernorm", "post_mlp_layernorm"))
    if kind in ("mlp", "experts"):
        # Gemma 4 runs its MLP beside its experts, and normalizes each before it normalizes their sum.
        own = child(layer, (f"post_feedforward_layernorm_{1 if kind == 'mlp' else 2}",))
        return after_mlp if own is None else own
    # In a layer with no norm after its MLP, `post_attention_layernorm` is the norm before the MLP.
    return None if after_mlp is None else child(layer, ("post_self_attn_layernorm", "post_attention_layernorm"))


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
    modules = [block.module for block in blocks(model, "attention")]
    return [(each, "scaling") for each in modules if isinstance(getattr(each, "scaling", None), float)]


def activations(model: Any) -> list[Any]:
    names = ("act_fn", "act", "activation_fn", "activation")
    found = (child(module, names) for layer in layers(model) for module in layer.modules())
    return [each for each in found if each is not None]


def linear_modules(model: Any) -> list[Any]:
    """Return the linear modules inside the layers, but not a subclass that does more, such as a router."""
    modules = [module for layer in layers(model) for module in layer.modules()]
    return [module for module in modules if type(module).forward is nn.Linear.forward or is_transposed(module)]


def is_transposed(product: Any) -> bool:
    """Return whether a linear module stores its weight as [inputs, outputs], as GPT-2's do."""
    return type(product).__name__ == "Conv1D"


def having(model: Any, attribute: str) -> list[Any]:
    """Return the modules inside the layers for which this attribute is set."""
    modules = (module for layer in layers(model) for module in layer.modules())
    return [module for module in modules if getattr(module, attribute, None) is not None]


def rotary_modules(model: Any) -> list[Any]:
    """Return the modules that compute RoPE's angles from positions."""
    return list(dict.fromkeys(module for module, _ in frequencies(model)))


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
