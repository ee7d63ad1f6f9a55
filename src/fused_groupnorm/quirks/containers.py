"""How diffusers' pipelines and everyone's autoencoders hold their models."""

import inspect

from torch import nn

_PIPELINES = "DiffusionPipeline", "ModularPipeline"
_CODERS = {"encode": "encoder", "decode": "decoder"}


def pipeline_models(pipeline: object) -> dict[str, nn.Module] | None:
    """The models of a pipeline by name, or None for anything else."""
    if not any(cls.__name__ in _PIPELINES for cls in type(pipeline).__mro__):
        return None
    return {name: part for name, part in vars(pipeline).items() if isinstance(part, nn.Module)}


def splits_by_memory(autoencoder: nn.Module) -> bool:
    """Whether its encoder and decoder are loops too, whose turns depend on the free memory."""
    return bool(getattr(type(autoencoder), "comfy_has_chunked_io", False))


def other_entrances(module: nn.Module) -> tuple[list[nn.Module], list[str]]:
    """What users run without calling the module: children, and the module's own methods.

    ``decode`` loops over tiles or frames, which a graph would unroll. So where it has a
    ``decoder`` to call, that is traced in its place. Likewise ``encode``.
    """
    children, methods = [], []
    for method, name in _CODERS.items():
        if not inspect.isfunction(getattr(type(module), method, None)):
            continue
        if isinstance(child := getattr(module, name, None), nn.Module):
            children.append(child)
        else:
            methods.append(method)
    return children, methods


def looping_methods(module: nn.Module) -> list[str]:
    """The methods of an autoencoder that call its children, perhaps many times."""
    coders, traced = other_entrances(module)
    names = [name for name in (*_CODERS, "forward") if name not in traced] if coders else []
    return [name for name in names if inspect.isfunction(getattr(type(module), name, None))]
