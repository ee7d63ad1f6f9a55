"""Starts the ComfyUI that the variable COMFYUI names, in the order of its main.py.

Import this before PyTorch: dynamic VRAM and ComfyUI's allocator must be set up first. Flags for
ComfyUI go in the variable COMFYUI_FLAGS, such as --disable-dynamic-vram.
"""

import functools
import os
import sys
from importlib import import_module
from unittest import mock

CHECKOUT = os.environ.get("COMFYUI")
_IS_EARLY = "torch" not in sys.modules

if CHECKOUT:
    sys.path.insert(0, CHECKOUT)
    import_module("comfy.options").enable_args_parsing()
    with mock.patch.object(sys, "argv", ["main.py", *os.environ.get("COMFYUI_FLAGS", "").split()]):
        _flags = import_module("comfy.cli_args")
    import_module("utils.install_util")  # before nodes.py puts another `utils` first
    if _IS_EARLY and os.path.exists("/dev/nvidiactl"):
        if _flags.enables_dynamic_vram():
            import_module("comfy_aimdo.control").init(nvml_pressure=True)
        import_module("cuda_malloc")


@functools.cache
def start():
    """Returns the `comfy` package, ready to use."""
    has_gpu = import_module("torch").cuda.is_available()
    if has_gpu and not _IS_EARLY:
        raise RuntimeError("import comfy_start before PyTorch. Give pytest `-p comfy_start`")
    if not has_gpu:  # with the attention that an NVIDIA card would get
        _flags.args.cpu = _flags.args.use_pytorch_cross_attention = True
    import_module("comfy.sd")
    comfy = sys.modules["comfy"]
    if has_gpu and _flags.enables_dynamic_vram():
        devices = comfy.model_management.get_all_torch_devices()
        aimdo = import_module("comfy_aimdo.control")
        if not aimdo.init_devices((device.index, 0) for device in devices):
            raise RuntimeError("comfy-aimdo did not start")
        aimdo.set_log_info()  # or it would call Python for each allocation
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True
    return comfy
