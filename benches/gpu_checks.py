"""Everything that takes a GPU, in one command: `python -m benches.gpu_checks`."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from . import ROOT


def steps(folder: Path) -> dict[str, list[str]]:
    pytest = [sys.executable, "-m", "pytest", "-q", "-rs"]
    # Kernel tests have "cuda" in their names. The sanitizer is too slow for the largest, and a graph
    # cannot be captured without torch's memory cache, which memcheck needs off.
    kernel_tests = [*pytest, "tests", "-k", "cuda and not past_2_31 and not cuda_graph"]
    return {
        "tests": [*pytest, "tests", "-k", "not past_2_31"],
        "past_2_31": [*pytest, "tests", "-k", "past_2_31"],
        "benchmarks": [*pytest, "benches", f"--figures={folder}"],
        "sweep": [sys.executable, "-m", "benches.sweep", f"--figures={folder}"],
        **{
            tool: ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *kernel_tests]
            for tool in ("memcheck", "racecheck")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="STEP", help="run only these steps")
    parser.add_argument("--figures", type=Path, default=ROOT / "build" / "gpu", metavar="FOLDER")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("These checks need an NVIDIA GPU and a CUDA build of torch, and torch sees no GPU.")
    folder = options.figures.resolve()
    commands = steps(folder)
    if unknown := set(options.only) - set(commands):
        parser.error(f"there is no step {unknown.pop()!r}. The steps are {', '.join(commands)}.")
    commands = {name: commands[name] for name in options.only or commands}
    if not all(shutil.which(command[0]) for command in commands.values()):
        sys.exit("Put compute-sanitizer, from the CUDA toolkit, on PATH, or name only the steps without it.")
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name, command in commands.items():
        # torch's allocator carves tensors from large blocks, inside which memcheck sees no overrun.
        variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
        print(f"{name}: writing {folder / name}.log", flush=True)
        with open(folder / f"{name}.log", "w") as log:
            if subprocess.run(
                command, cwd=ROOT, env=os.environ | variables, stdout=log, stderr=log
            ).returncode:
                failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")
    print(f"All passed. For the page, run: python -m benches.page --figures {folder}")


if __name__ == "__main__":
    main()
