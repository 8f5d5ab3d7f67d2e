"""The reference's one copy of the weights, from which the model computes in any dtype."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from parity.reference.hf.loading import ModelFolder
from parity.reference.hf.placement import free_on_host
from parity.reference.patching import Edit
from parity.reference.widening import WidenedTensor


@contextmanager
def matrices_as_stored(checkpoint: ModelFolder, skeleton: Any) -> Iterator[None]:
    """Give the checkpoint's dtype to the matrices of `skeleton`, and of any float32 model that is built meanwhile.

    Loading the whole model in 16 bits would also round its constants, and any tensor that is stored in float32.
    """
    dtype = getattr(torch, checkpoint.dtype)
    wider = {name: sorted(shape) for name, (own, shape) in checkpoint.matrices.items() if own != checkpoint.dtype}
    wide_shapes = list(wider.values())
    shapes = [sorted(each.shape) for each in skeleton.parameters()]
    # A tensor that transformers joins with others or splits cannot be recognized by its shape.
    if any(shape not in shapes for name, shape in wider.items() if name.endswith(".weight")):
        dtype = torch.float32

    def narrow(module: Any, name: str, weight: Any) -> None:
        if weight.is_meta and weight.ndim > 1 and weight.is_floating_point():
            weight.data = weight.data.to(torch.float32 if sorted(weight.shape) in wide_shapes else dtype)

    for name, weight in skeleton.named_parameters():
        narrow(skeleton, name, weight)
    with register_module_parameter_registration_hook(narrow):
        yield


class StoredWeights:
    """Takes over a loaded model's weights, wherever they lie, and has the model compute in float32 on one device."""

    def __init__(self, model: Any, checkpoint: ModelFolder, device: str) -> None:
        self._model, self._checkpoint, self._device = model, checkpoint, torch.device(device)
        self._dtypes: dict[str, dict[str, torch.dtype]] = {}
        self.tensors = _unhooked_weights(model)
        if self._device.type != "cpu":
            _lock_in_memory(self.tensors)
        for name, tensor in self.tensors.items():
            setattr(*self._owner(name), self._parameter(tensor, torch.float32))
        for name, buffer in model.named_buffers(remove_duplicate=False):
            setattr(*self._owner(name), buffer.to(self._device))

    def edits_for(self, dtype: str) -> list[Edit]:
        """Return the edits that give each weight and buffer the dtype that it would have if loaded in `dtype`."""
        if dtype == "float32":
            return []
        if dtype not in self._dtypes:
            self._dtypes[dtype] = self._dtypes_in(dtype)
        dtypes = self._dtypes[dtype]
        weights = {name: self._parameter(each, dtypes[name]) for name, each in self.tensors.items()}
        buffers = self._model.named_buffers(remove_duplicate=False)
        tensors = weights | {name: each.to(dtypes.get(name, each.dtype)) for name, each in buffers}
        return [(*self._owner(name), tensor) for name, tensor in tensors.items()]

    def _dtypes_in(self, dtype: str) -> dict[str, torch.dtype]:
        skeleton = self._checkpoint.skeleton(dtype)
        patterns = list(skeleton._keep_in_fp32_modules_strict or ())
        patterns += skeleton._keep_in_fp32_modules or () if dtype == "float16" else ()
        tensors = [*skeleton.named_parameters(remove_duplicate=False), *skeleton.named_buffers(remove_duplicate=False)]
        return {
            name: torch.float32
            if each.is_floating_point() and any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)
            else each.dtype
            for name, each in tensors
        }

    def _owner(self, name: str) -> tuple[Any, str]:
        module, _, attribute = name.rpartition(".")
        return self._model.get_submodule(module), attribute

    def _parameter(self, stored: Tensor, dtype: torch.dtype) -> nn.Parameter:
        is_ready = stored.dtype == dtype == torch.float32 and stored.device == self._device
        if is_ready or stored.ndim < 2 or not stored.is_floating_point():
            tensor = stored.to(self._device, dtype if stored.is_floating_point() else stored.dtype)
        else:
            tensor = WidenedTensor(stored, dtype, self._device)
        return nn.Parameter(tensor, requires_grad=False)


def _lock_in_memory(tensors: dict[str, Tensor]) -> None:
    """Move host weights to page-locked memory, which a GPU reads several times as fast, if there is ample room."""
    names = [name for name, each in tensors.items() if each.is_cpu and each.ndim > 1]
    # torch rounds each such block up to a power of two.
    if 3 * sum(tensors[name].nbytes for name in names) < free_on_host():
        tensors |= {name: tensors[name].pin_memory() for name in names}


def _unhooked_weights(model: Any) -> dict[str, Tensor]:
    """Return each weight where accelerate put it, and remove its hooks. A weight on disk is mapped, and not read."""
    offloaded: Any = None
    if hooks := [module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook")]:
        from accelerate.hooks import remove_hook_from_module

        hooks = [each for hook in hooks for each in getattr(hook, "hooks", [hook])]
        if offloaded := next((hook.weights_map.dataset for hook in hooks if getattr(hook, "offload", False)), None):
            offloaded.device = "cpu"
        remove_hook_from_module(model, recurse=True)
    return {
        name: (offloaded[name] if weight.is_meta else weight).detach()
        for name, weight in model.named_parameters(remove_duplicate=False)
    }
