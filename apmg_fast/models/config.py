"""The settings that define a model. A checkpoint stores them all."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from apmg_fast.settings import Settings, require_known, setting


@dataclass(frozen=True)
class ModelConfig(Settings):
    family: ClassVar[str]  # whose recipes and ablations apply

    backbone: str = setting("", "the timm model to start from")
    height: int = setting(256, "frame height in pixels", low=16, high=2048)
    width: int = setting(128, "frame width in pixels", low=16, high=2048)


@dataclass(frozen=True)
class APMGConfig(ModelConfig):
    family = "apmg"

    embedding: str = setting(
        "cap", "CAP, CAP without the sort, or the ViT's own patches", choices=("cap", "unsorted", "plain")
    )
    patch: int = setting(4, "a: the side of a patch in pixels", low=1, high=2048)
    window: int = setting(4, "b: the side of a window in patches", low=2, high=2048)
    parts: int = setting(2, "p: tokens made from each window", low=1)
    reduction: int = setting(4, "e: the width divided by that of the scoring matrices", low=1)
    raster_path: bool = setting(True, "add a merge of the unsorted patches to CAP's")
    compare_to: str = setting("mean", "score against the clip's mean frame or all its frames", choices=("mean", "all"))
    score_grad: str = setting("softsort", "how the scoring matrices learn", choices=("softsort", "none"))
    temperature: float = setting(0.25, "softsort's, in standard deviations of a window's scores", low=1e-3)
    stripes: tuple[int, ...] = setting((1, 2, 4), "horizontal stripes at each granularity", low=1, high=1024)
    layers: int = setting(0, "use only the backbone's first layers; 0 uses all", low=0)
    branch_layers: int = setting(
        1, "how many of the layers each granularity has to itself; with 0, a stripe is its tokens' mean", low=0
    )
    pooling: str = setting("cosine", "how frames are pooled", choices=("cosine", "mean"))
    drop_path: float = setting(0.1, "stochastic depth of the last layer", low=0, high=0.9)
    cameras: int = setting(0, "the number of camera embeddings", low=0, high=10**6)


@dataclass(frozen=True)
class MITWAConfig(ModelConfig):
    family = "mitwa"

    part_count: int = setting(6, "horizontal stripes; 0 leaves the global branch alone", low=0, high=256)
    part_width: int = setting(256, "the width of each stripe's bottleneck", low=1, high=16384)
    weighting: str = setting(
        "time", "normalise MI-TWA over time, or over parts as Eq. 3 is printed", choices=("time", "parts", "equal")
    )
    triplet: bool = setting(True, "add the triplet loss to the cross-entropy")
    margin: float = setting(0.3, "the triplet margin", low=0)


class Preset(NamedTuple):
    """`rate` is the one at which AdamW fine-tunes the backbone. Without it, a recipe keeps its own optimiser."""

    config: type[ModelConfig]
    backbone: str
    rate: float | None = None


CLIP = "vit_base_patch16_clip_quickgelu_224.openai"
MODELS = {
    "apmg_base": Preset(APMGConfig, "vit_base_patch16_224.augreg2_in21k_ft_in1k", 2.5e-5),
    "apmg_small": Preset(APMGConfig, "vit_small_patch16_224.augreg_in21k_ft_in1k", 2e-4),
    "apmg_tiny": Preset(APMGConfig, "vit_tiny_patch16_224.augreg_in21k_ft_in1k", 2e-4),
    "apmg_clip": Preset(APMGConfig, CLIP, 2e-5),
    "apmg_dinov2": Preset(APMGConfig, "vit_small_patch14_dinov2.lvd142m", 1.5e-5),
    "mitwa_resnet50": Preset(MITWAConfig, "resnet50.a1_in1k"),
    "mitwa_resnet18": Preset(MITWAConfig, "resnet18.a1_in1k"),
}


def config_class(name: str) -> type[ModelConfig]:
    if name not in MODELS:
        raise ValueError(f"model must be one of {', '.join(MODELS)}; got {name!r}")
    return MODELS[name].config


def require_settings(model: str, names: Collection[str], known: Collection[str]) -> None:
    """`require_known`, which tells a setting of another kind of model from a misspelling."""
    own = config_class(model).names()
    for name in names:
        if name not in own and (owners := [other for other in MODELS if name in config_class(other).names()]):
            raise ValueError(f"{model} has no setting {name!r}; it belongs to {', '.join(owners)}")
    require_known(names, known, model)


def model_config(name: str, values: Mapping[str, Any]) -> ModelConfig:
    kind = config_class(name)
    require_settings(name, values, kind.names())
    return kind(**{**values, "backbone": values.get("backbone") or MODELS[name].backbone})
