"""Argument errors."""

import pytest
import torch

from apmg_fast import ops
from tests.harness.oracle import attention, cap, cap_on_pixels, partition, pooling


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (cap, {"video": torch.zeros(1, 2, 3, 20, 16)}, "video .* multiples of 16"),
        (cap, {"video": torch.zeros(2, 3, 16, 16)}, r"video must have shape \(B, T, 3, H, W\)"),
        (cap, {"video": torch.zeros(1, 2, 3, 16, 16, dtype=torch.uint8)}, "video must be a floating"),
        (cap, {"video": torch.zeros(1, 2, 3, 16, 16).half()}, "patch_weight is torch.float32 but video"),
        (cap, {"merge_weight": torch.zeros(32, 5, 32)}, "merge_weight has 5 slots.* 16 patches"),
        (cap, {"score_y": torch.zeros(8, 32)}, r"score_y must have shape \(16, 32\)"),
        (cap, {"compare_to": "median"}, "compare_to must be one of mean, all"),
        (cap_on_pixels, {"normalisation": ((0.5,), (0.5,))}, "needs 3 means"),
        (cap_on_pixels, {"normalisation": ((0.5,) * 3, (0.0,) * 3)}, "positive deviations"),
        (cap, {"window": 1}, "window must be at least 2"),
        (partition, {"patches": torch.zeros(1, 0, 2, 4, 32)}, "patches needs T"),
        (attention, {"stripes": (1, 2, 3)}, "stripes must .* divide the 16 tokens"),
        (attention, {"stripes": (1, 2)}, r"queries must have shape \(2, 2, heads, 64\)"),
        (pooling, {"x": torch.zeros(2, 0, 1, 4)}, "at least one frame"),
        (pooling, {"backend": "fast"}, "backend must be one of"),
    ],
)
def test_errors_name_the_argument(make, changes, message):
    case = make()
    with pytest.raises(ValueError, match=message):
        getattr(ops, case.op)(**case.tensors | case.options | changes)
