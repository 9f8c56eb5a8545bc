"""Take weights from a file whole and sound, or not at all."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from apmg_fast import archive


def zeros(tensors: Mapping[str, Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if tensor.is_floating_point() and not any(_range(tensor))]


def _range(tensor: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.aminmax()) if tensor.numel() else ()


def require_sound(path: Path, tensors: Mapping[str, Tensor], saved_as_zero: Container[str] | None = None) -> None:
    """Refuse NaN, infinity and lost values. Some tensors start at zero, so without the list of those that were
    `saved_as_zero`, it takes half of the matrices to tell."""
    ranges = {name: _range(tensor) for name, tensor in tensors.items() if tensor.is_floating_point()}
    if broken := [name for name, ends in ranges.items() if not all(end.isfinite() for end in ends)]:
        raise ValueError(f"{path} is broken: {len(broken)} of its tensors hold NaN or infinity, such as {broken[0]}")
    empty = [name for name, ends in ranges.items() if not any(ends)]
    matrices = {name for name in ranges if tensors[name].ndim > 1}
    lost = [name for name in empty if saved_as_zero is not None and name not in saved_as_zero]
    if 2 * len(matrices.intersection(empty)) > len(matrices):
        lost = empty
    if lost:
        raise ValueError(f"{path} is broken: {len(lost)} of its tensors have been zeroed, such as {lost[0]}")


def _without_prefix(tensors: dict[str, Any], wanted: Container[str]) -> dict[str, Any]:
    """Training code saves a backbone under a name of its own, such as `base.` or `module.backbone.`."""
    cuts = ((name, cut) for name in tensors for cut in range(len(name)) if cut == 0 or name[cut - 1] == ".")
    prefixes = Counter(name[:cut] for name, cut in cuts if name[cut:] in wanted).most_common(2)
    if not prefixes or not prefixes[0][0]:
        return tensors
    (prefix, count), *others = prefixes
    if others and others[0][1] == count > len(tensors) / 4:
        raise ValueError(f"it has one backbone under {prefix!r} and another under {others[0][0]!r}; save just one")
    inside = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return inside if count > len(inside) / 2 else tensors


def _in_timms_terms(backbone: Any, path: Path) -> dict[str, Tensor]:
    if path.suffix == ".npz":  # timm looks up each of the model's tensors in it, and fails if one is missing
        backbone.load_pretrained(str(path))
        return backbone.state_dict()
    tensors = _without_prefix(timm.models.load_state_dict(str(path)), backbone.state_dict())
    convert = getattr(inspect.getmodule(backbone), "checkpoint_filter_fn", None)  # other sizes and makers' names
    return convert(tensors, backbone) if convert else tensors


def load_backbone(backbone: Any, name: str, path: Path) -> None:
    """Fill every tensor of a timm model from a file. timm itself would leave those that the file lacks at random."""
    if not path.is_file():
        raise FileNotFoundError(f"backbone weights {path} do not exist")
    if kind := archive.kind_of(path):
        raise ValueError(
            f"{path} is an apmg-fast {kind} file, not a backbone's weights; "
            "to start from a checkpoint, use train --from"
        )
    wanted = {key: tensor for key, tensor in backbone.state_dict().items() if tensor.is_floating_point()}
    try:
        found = _in_timms_terms(backbone, path)
    except Exception as error:  # safetensors, torch, NumPy and timm each raise their own kinds
        reason = " ".join(str(error).split())[:200]
        raise ValueError(f"cannot read the {len(wanted)} tensors of {name} from {path}: {reason}") from error
    if missing := [key for key in wanted if getattr(found.get(key), "shape", None) != wanted[key].shape]:
        raise ValueError(
            f"{path} does not fit {name}: {len(missing)} of the backbone's {len(wanted)} tensors are missing or have "
            f"another shape, such as {missing[0]}"
        )
    # A deeper network has every tensor of a shallower one. Heads are outside these modules, and do not matter.
    modules, known = {key.partition(".")[0] for key in wanted}, backbone.state_dict().keys()
    if extra := [key for key in found if key not in known and key.partition(".")[0] in modules]:
        raise ValueError(
            f"{path} is of a larger model than {name}: it has {len(extra)} more tensors, such as {extra[0]}"
        )
    require_sound(path, {key: found[key] for key in wanted})
    backbone.load_state_dict({key: found[key] for key in known if key in found}, strict=False)
