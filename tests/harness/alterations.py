"""What people do to a finished block, and the results to compare afterwards."""

import torch
from torch.nn.utils import parametrize


def perturbed(module):
    """So that no bias or scale can be forgotten unnoticed."""
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module


def results(module, x, **options):
    """The output and every gradient, from the same random numbers at each call."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    out = module(x, **options)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    with torch.autocast(x.device.type, enabled=False):
        return [out, *torch.autograd.grad(out, [x, *module.parameters()], grad)]


class Adapter(torch.nn.Module):
    """Like LoRA's wrappers, it passes the wrapped layer's attributes on."""

    def __init__(self, base):
        super().__init__()
        self.base, self.out_features = base, base.out_features
        self.update = torch.nn.Linear(base.in_features, base.out_features, device=base.weight.device)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + 2 * self.update(x)


class Tripled(torch.nn.Module):
    def forward(self, weight):
        return 3 * weight


class Packed(torch.Tensor):
    """Like a quantised weight, it means something else to a linear layer than its stored values."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if function is not torch.nn.functional.linear:
            return super().__torch_function__(function, types, arguments, options)
        with torch._C.DisableTorchFunctionSubclass():
            return function(arguments[0], 3 * arguments[1], *arguments[2:])


def mix_tokens(module, inputs, output):
    return 3 * output.roll(1, 1)


def replace_forward(layer):
    layer.forward = lambda x: -2 * torch.nn.Linear.forward(layer, x)


ALTERATIONS = {
    "qkv-adapter": lambda block: setattr(block.attn, "qkv", Adapter(block.attn.qkv)),
    "mlp-adapter": lambda block: setattr(block.mlp, "fc2", Adapter(block.mlp.fc2)),
    "qkv-hook": lambda block: block.attn.qkv.register_forward_hook(mix_tokens),
    "mlp-hook": lambda block: block.mlp.register_forward_hook(mix_tokens),
    "block-hook": lambda block: block.register_forward_hook(mix_tokens),
    "norm-pre-hook": lambda block: block.norm1.register_forward_pre_hook(lambda module, inputs: (-inputs[0],)),
    "parametrised": lambda block: parametrize.register_parametrization(block.attn.qkv, "weight", Tripled()),
    "replaced-forward": lambda block: replace_forward(block.attn.proj),
    "tensor-subclass": lambda block: setattr(
        block.attn.qkv, "weight", torch.nn.Parameter(block.attn.qkv.weight.detach().as_subclass(Packed))
    ),
}
