"""Importing this makes any script run the graph pass on CPU tensors.

    PYTHONPATH=tests/support python -c "import without_gpu, my_script"

PyTorch's ops stand in for the kernels. So it shows what is rewritten and whether that is right,
and says nothing about the kernels or about speed.
"""

import runpy
from pathlib import Path

# By its path, so that this works however it was imported.
runpy.run_path(str(Path(__file__).with_name("cpu_as_gpu.py")))["install"](setattr)
