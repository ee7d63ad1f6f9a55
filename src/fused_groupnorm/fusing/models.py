"""The modules of whatever a user hands in as a model."""

from torch import nn

from ..quirks import pipeline_models


def roots_of(model: object) -> dict[str, nn.Module]:
    roots = {"": model} if isinstance(model, nn.Module) else pipeline_models(model)
    if roots is not None:
        return roots
    message = f"model must be an nn.Module or a diffusers pipeline, not {type(model).__name__}"
    if any(cls.__module__.startswith("comfy.") for cls in type(model).__mro__):
        message += ". In ComfyUI, use the nodes Fused GroupNorm (Model) and Fused GroupNorm (VAE)"
    raise TypeError(message)


def named_modules(model: object) -> dict[str, nn.Module]:
    seen: set[nn.Module] = set()
    return {
        name: module
        for prefix, root in roots_of(model).items()
        for name, module in root.named_modules(seen, prefix)
    }
