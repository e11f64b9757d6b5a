"""Download the wheels that a GPU machine with PyTorch but no network may lack. `gpu_check.py` installs from them."""

import argparse
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Final

from gpu_stages import ROOT

FOLDER: Final = ROOT / "build/gpu-wheels"
CARRIED: Final = ("islpy", "llvmlite", "ml_dtypes", "platformdirs", "hypothesis", "pytest", "pytest-xdist")
# Too large to carry unasked, and usual beside PyTorch. Each with the module that shows that it is there.
EXPECTED: Final = {
    "cuda-bindings": "cuda.bindings",
    **{name: name for name in ("numpy", "scipy", "torch", "transformers")},
    **{name: name for name in ("jinja2", "pygments", "safetensors", "tokenizers", "typer")},  # Those need these.
}
_GLIBC_MINORS: Final = (17, 24, 26, 27, 28)  # pip matches a wheel's tag exactly.


def install_missing(site: Path) -> list[str]:
    """Put into `site` what this Python lacks, or has in a version that will not do. It gives the wheels' names."""
    absent = [name for name, module in EXPECTED.items() if not _exists(module)]
    offline = "install", "--no-index", "--find-links", str(FOLDER)
    try:
        plan = json.loads(_pip(*offline, "--dry-run", "--report", "-", *_requirements(), *absent))["install"]
        if wanted := [f"{each['metadata']['name']}=={each['metadata']['version']}" for each in plan]:
            _pip(*offline, "--no-deps", "--no-compile", "--target", str(site), *wanted)
    except subprocess.CalledProcessError as error:
        command = f'make gpu-wheels ARGS="{" ".join(absent)}"' if absent else "make gpu-wheels"
        raise SystemExit(
            f"error: {sys.executable} lacks a package, and {FOLDER} cannot supply it.\n{error.stderr}"
            f"Run `{command}` where there is a network, and bring that folder along."
        ) from None
    return wanted


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent is missing.
        return False


def _requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["test"]
    return [line for line in lines if re.split(r"[^\w-]", line)[0] in CARRIED]


def _pip(*arguments: str) -> str:
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--disable-pip-version-check"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("more", nargs="*", help="other packages that the machine lacks")
    parser.add_argument("--python", default="3.12", help="the version on that machine")
    parser.add_argument("--machine", default="x86_64", help="its processor")
    arguments = parser.parse_args()
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    options = [f"--python-version={arguments.python}", *(f"--platform={tag}_{arguments.machine}" for tag in tags)]
    shutil.rmtree(FOLDER, ignore_errors=True)
    try:
        _pip("download", "--only-binary=:all:", "--dest", str(FOLDER), *options, *_requirements(), *arguments.more)
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"error: the wheels cannot be downloaded.\n{error.stderr}") from None
    for name in EXPECTED.keys() - arguments.more:  # Some came as dependencies.
        for wheel in FOLDER.glob(f"{name.replace('-', '_')}-*.whl"):
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in FOLDER.iterdir()]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB, in {FOLDER.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
