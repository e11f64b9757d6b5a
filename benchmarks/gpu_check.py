"""Run the GPU tests and timings on a real card, with no network, and write gpu-check.json.

Only the standard library is imported until the packages that this Python lacks have been installed.
"""

import argparse
import ctypes
import importlib.metadata
import json
import os
import platform
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from gpu_goals import MAIN_FORMATS, OTHER_FORMATS, OURS, verdicts
from gpu_stages import ROOT, run_stage
from gpu_wheels import CARRIED, EXPECTED, install_missing

_TOTAL_SECONDS: Final = 450
_MOST_WORKERS: Final = 8  # Each holds a context on the card.
_STAGES: Final = {"tests": 220, **dict.fromkeys(MAIN_FORMATS, 80), **dict.fromkeys(OTHER_FORMATS, 40)}  # Seconds.


def require_card() -> None:
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        raise SystemExit("error: there is no NVIDIA driver here. `make test` runs the GPU tests emulated.") from None
    if status:
        raise SystemExit(f"error: the NVIDIA driver finds no GPU (code {status}). Check nvidia-smi.")


def describe_card() -> dict[str, Any]:
    from bitlathe.errors import BitlatheError
    from bitlathe.targets.cuda_driver import call, capability_of, card
    from bitlathe.targets.nvidia import architectures_for

    try:
        gpu = card(0, None)
    except BitlatheError as error:
        raise SystemExit(f"error: {error}") from None
    return {
        "name": call("cuDeviceGetName", 256, call("cuDeviceGet", 0)).partition(b"\0")[0].decode(),
        "capability": capability_of(0),
        "multiprocessors": gpu.multiprocessors,
        "architectures": architectures_for(capability_of(0)),
        "driver_cuda_version": call("cuDriverGetVersion"),
    }


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {n: importlib.metadata.version(n) for n in (*CARRIED, *EXPECTED)}


def _command(stage: str) -> list[str]:
    if stage != "tests":
        return ["benchmarks/gpu_times.py", stage]
    files = [*sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/test_gpu_*.py")), "tests/test_cuda.py"]
    files += ["tests/test_language.py", "tests/test_lessons.py"]
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    # Whatever other plugins the machine has are no part of these tests.
    plugins = "--disable-plugin-autoload", "-p", "xdist.plugin", "-p", "gpu_outcomes", "-p", "no:cacheprovider"
    return ["-m", "pytest", *plugins, f"--numprocesses={workers}", "--dist=worksteal", "--tb=short", *files]


def _outcomes(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    last = {each["test"]: each for each in records}
    return {
        "counts": Counter(each["outcome"] for each in last.values()),
        "outcomes": {test: each["outcome"] for test, each in last.items()},
        "failures": {test: each["detail"] for test, each in last.items() if each["outcome"] == "failed"},
    }


def _summarise(report: Mapping[str, Any]) -> None:
    tests = report["tests"]
    bad = [f"{outcome}: {test}" for test, outcome in tests["outcomes"].items() if outcome in ("failed", "unfinished")]
    print(f"\n{report['card']['name']}. Tests: {dict(tests['counts'])}", *bad[:20], sep="\n")
    print("\n| Weights | M x N x K | Bitlathe, us | Peers, us (our ratio) |\n|---|---|---|---|")
    for each in report["times"]:
        times = each["microseconds"]
        ours = f"{times[OURS]:.1f}" if OURS in times else each["errors"][OURS][:100]
        peers = ", ".join(f"{peer} {times[peer]:.1f} ({ratio:.2f}x)" for peer, ratio in each["ratios"].items())
        print(f"| {each['format']} | {each['m']} x {each['n']} x {each['k']} | {ours} | {peers} |")
    for goal in report["h100_targets"]:
        verdict = {True: "met", False: "missed", None: "not measured in full"}[goal["met"]]
        print(f"{goal['format']} at {goal['goal']}x cuBLAS for M in {list(goal['m'])}: {verdict}")


def check(stages: Sequence[str], folder: Path, private: Path) -> bool:
    """Whether every stage that had the time to start passed. A speed that falls short is no failure."""
    deadline, site = time.monotonic() + _TOTAL_SECONDS, private / "site"
    installed = install_missing(site)
    paths = [str(ROOT / "src"), str(site), str(ROOT / "benchmarks")]
    sys.path[:0] = paths
    card = describe_card()
    variables = {
        "PYTHONPATH": os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])]),
        "TEST_GPUS": " ".join(card["architectures"]),
        "BITLATHE_CACHE": str(private / "cache"),
        "HF_HUB_OFFLINE": "1",
    }
    report: dict[str, Any] = {"card": card, "versions": _versions(), "installed_from_wheels": installed}
    report |= {"stages": {name: {"status": "not run"} for name in stages}, "tests": _outcomes([]), "times": []}
    folder.mkdir(parents=True, exist_ok=True)
    (log := folder / "gpu-check.log").write_text("")
    for name in stages:
        left = deadline - time.monotonic()
        if left >= _STAGES[name] or name not in OTHER_FORMATS:
            stage = run_stage(_command(name), variables, min(_STAGES[name], left), log)
            print(f"{name}: {stage.status} after {stage.seconds} s", flush=True)
            report["stages"][name] = {"status": stage.status, "seconds": stage.seconds}
            if name == "tests":
                report["tests"] = _outcomes(stage.records)
            else:
                report["times"] += stage.records
        report["h100_targets"] = verdicts(report["times"])
        (folder / "gpu-check.json").write_text(json.dumps(report, indent=2))
    _summarise(report)
    print(f"\ngpu-check.json and gpu-check.log are in {folder}")
    return all(stage["status"] in ("passed", "not run") for stage in report["stages"].values())


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the GPU tests and timings on a real card.")
    parser.add_argument("--only", nargs="+", choices=_STAGES, default=list(_STAGES), help="the stages to run")
    stages = parser.parse_args().only
    require_card()
    with tempfile.TemporaryDirectory() as private:
        has_passed = check(stages, Path(os.environ.get("OUT") or ROOT / "build"), Path(private))
    raise SystemExit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
