"""Makes every linear layer of a model multiply with a kernel that has `hgemm`'s arguments."""

import torch


class KernelLinear(torch.nn.Module):
    def __init__(self, linear, hgemm):
        super().__init__()
        self.weight, self.bias, self.hgemm = linear.weight, linear.bias, hgemm

    def forward(self, x):
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = rows.new_empty(len(rows), len(self.weight))
        self.hgemm(out=out, a=rows, b=self.weight)
        out = out.view(*x.shape[:-1], -1)
        return out if self.bias is None else out + self.bias


def use_hgemm(model, hgemm):
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, KernelLinear(module, hgemm))
