"""8-bit products, against the same layers in floating point."""

import copy

import pytest
import torch
from timm.layers.activations import QuickGELU
from torch.nn import functional as F

from apmg_fast import create_model, nn
from apmg_fast.ops import int8, int8_conv
from tests.harness.jobs import SMALL_MODELS
from tests.harness.oracle import DEVICE
from tests.models.test_fast_blocks import blocks, layer_backends


def error(got, wanted):
    return (got.float() - wanted).norm() / wanted.norm()


@pytest.mark.sanitized
@layer_backends
@pytest.mark.parametrize("gelu", [False, True])
def test_a_linear_layer_with_outliers_zeros_and_nan(backend, gelu):
    x, weight, bias = (torch.randn(size, device=DEVICE) for size in [(3, 45, 176), (136, 176), 136])
    x[..., 5], weight[:, 5] = 40, weight[:, 5] / 40
    x[0] *= 1e-3
    x[1, 0], x[2, 0, 7] = 0, torch.nan
    got = int8.linear(x.half(), int8.rounded(weight), bias if gelu else None, backend, gelu).flatten(0, 1)
    wanted = (F.gelu(F.linear(x, weight, bias)) if gelu else F.linear(x, weight)).flatten(0, 1)
    unrotated = 40 / 127 / 12**0.5  # the error of rounding such tokens as they are
    assert max(error(got[rows], wanted[rows]) for rows in (slice(45), slice(91, None))) < unrotated / 2
    assert got[90].isnan().all()
    torch.testing.assert_close(got[45], wanted[45].half())


def test_the_largest_products_do_not_saturate():
    """On a CPU without VNNI, weights with the usual steps would lose half of these sums."""
    weight = torch.cat([torch.ones(8, 64), -torch.ones(8, 64), torch.randn(16, 64)])
    ones, rounded = torch.ones(40, 64), int8.rounded(weight)
    wanted = ones @ (rounded.levels * rounded.steps[:, None]).T
    torch.testing.assert_close(int8.linear(ones, rounded, None, "torch"), wanted, atol=1e-4, rtol=1e-5)
    kernel, maps = weight[..., None, None].expand(-1, -1, 3, 3), torch.ones(2, 64, 5, 5)
    got = int8_conv.convolve(maps, int8_conv.rounded_kernel(kernel), torch.zeros(32), (1, 1), (0, 0), (1, 1))
    assert error(got, F.conv2d(maps, kernel)) < 0.005


@pytest.mark.parametrize("side", [1, 3])
def test_a_convolution_keeps_the_maps_means(side):
    maps, weight, bias = torch.rand(3, 32, 9, 6) + 2, torch.randn(24, 32, side, side), torch.randn(24)
    maps[0] *= 100
    geometry = (2, 2), (side // 2,) * 2, (1, 1)
    got = int8_conv.convolve(maps, int8_conv.rounded_kernel(weight), bias, *geometry)
    assert max(map(error, got, F.conv2d(maps, weight, bias, *geometry))) < (0.006 if side == 3 else 0.004)


@pytest.mark.parametrize("options", [{}, {"init_values": 0.5}, {"act_layer": QuickGELU}], ids=str)
@torch.no_grad()
def test_blocks_and_one_with_a_hook(options):
    fast, x = nn.FastBlocks(*blocks(3, **options)).eval(), torch.randn(4, 17, 64, device=DEVICE)
    wanted = torch.nn.Sequential(*fast)(x)
    fast.use_int8()
    assert 1e-3 < error(fast(x) - x, wanted - x) < 0.04
    fast[1].mlp.register_forward_hook(lambda module, inputs, output: 5 * output)
    assert error(fast(x), torch.nn.Sequential(*fast)(x)) < 0.04 < error(fast(x), wanted)


@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.parametrize("in_int8", [False, True])
@torch.no_grad()
def test_a_frozen_model_keeps_its_state_dict_and_follows_a_new_one(name, in_int8):
    first, second = (create_model(name, False, **SMALL_MODELS[name]) for _ in range(2))
    video = torch.randint(256, (2, 3, 3, 64, 32), dtype=torch.uint8)
    for parameter in second.parameters():  # a new ResNet's branches start at zero
        parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    second(video)  # so that its norms have statistics
    frozen = first.freeze(int8=in_int8)
    torch.testing.assert_close(frozen.state_dict(), first.state_dict(), rtol=0, atol=0)
    frozen(video)
    frozen.load_state_dict(second.state_dict())
    low, high = (1e-4, 0.03) if in_int8 else (0, 1e-5)
    assert low <= error(copy.deepcopy(frozen)(video), second.eval()(video)) < high
