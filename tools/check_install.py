"""Installs the package as a new user would, and runs `doctor` and a small `bench` with no compiler.

    python tools/check_install.py             a wheel, the sdist and a git URL, in a new environment
    python tools/check_install.py --offline   a wheel, beside this Python's own PyTorch

The first downloads PyTorch, needs 10 GB of temporary space, and takes the last commit for the git
URL. The second needs hatchling, and neither pip nor a network.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# In one process, as importing PyTorch takes longer than all the rest.
USE = """
import sys
from pathlib import Path

import torch

import fused_groupnorm
from fused_groupnorm.__main__ import main

if Path.cwd() not in Path(fused_groupnorm.__file__).resolve().parents:
    sys.exit(f"imported another copy: {fused_groupnorm.__file__}")
for name in ("fused_groupnorm", "fused_groupnorm_inductor"):
    torch.compile(torch.nn.GroupNorm(2, 4), backend=name)  # raises if the name is not found
bench = ["bench", "--shape", "2x64x16x16", "--mode", "forward", "train"]
sys.exit(main(["doctor"]) or main(bench))
"""


def build(python, folder):
    command = [python, "-m", "hatchling", "build", "--directory", folder / "dist"]
    subprocess.run(command, cwd=ROOT, check=True)
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    return wheel, sdist


def use(python, folder, name, python_path=()):
    print(f"\n== Installed from the {name}", flush=True)
    hidden = ("CC", "CXX", "CUDA_HOME", "CUDA_PATH")
    environment = {key: value for key, value in os.environ.items() if key not in hidden}
    environment.update(
        PATH=str(folder / "nothing"),
        PYTHONPATH=os.pathsep.join(python_path),
        FUSED_GROUPNORM_CACHE_DIR=str(folder / f"cache for the {name}"),
        FUSED_GROUPNORM_STRICT="1",
    )
    subprocess.run([python, "-c", USE], cwd=folder, env=environment, check=True)


def check_offline(folder):
    wheel, _ = build(sys.executable, folder)
    with zipfile.ZipFile(wheel) as archive:  # which is all that installing a pure wheel takes
        archive.extractall(folder / "site")
    use(sys.executable, folder, "wheel", [str(folder / "site"), os.environ.get("PYTHONPATH", "")])


def check_in_new_environment(folder):
    os.environ.pop("PYTHONPATH", None)

    def new_python(name):
        subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
        return folder / name / "bin" / "python"

    def pip(python, *arguments):
        subprocess.run([python, "-m", "pip", "--quiet", *arguments], cwd=folder, check=True)

    builder, user = new_python("builder"), new_python("user")
    pip(builder, "install", "hatchling")
    wheel, sdist = build(builder, folder)
    for name, source in {"wheel": wheel, "sdist": sdist, "git URL": f"git+{ROOT.as_uri()}"}.items():
        pip(user, "install", "--no-compile", source)
        pip(user, "check")
        use(user, folder, name)
        pip(user, "uninstall", "--yes", "fused-groupnorm")  # its dependencies serve the next


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--offline", action="store_true", help="only the wheel, with no download")
    check = check_offline if parser.parse_args().offline else check_in_new_environment
    with tempfile.TemporaryDirectory() as folder:
        try:
            check(Path(folder).resolve())
        except subprocess.CalledProcessError as error:
            sys.exit(f"FAILED: the step above ended with status {error.returncode}")
    print("\nEvery installation works.")


if __name__ == "__main__":
    main()
