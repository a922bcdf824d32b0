"""The Triton kernels compile for real GPUs, which the interpreter cannot show.

Every variant is compiled for sm_90 under the oldest supported Triton, and for each GPU in turn under the
installed one. GPUREG_OLD_TRITON names the folder of `pip install --target FOLDER triton==3.6.0`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from variants import VARIANTS

TESTS = Path(__file__).parent
CAPABILITIES = [80, 89, 90]


def chosen_variants(old, capability):
    turn = CAPABILITIES.index(capability)
    return [
        name
        for number, (name, variant) in enumerate(VARIANTS.items())
        if variant.everywhere or (capability == 90 if old else number % len(CAPABILITIES) == turn)
    ]


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("old", [False, True], ids=["installed", "oldest"])
def test_kernels_compile_without_tf32_or_spills(old, capability):
    paths = [str(TESTS.parent)]
    if old:
        if not os.environ.get("GPUREG_OLD_TRITON"):
            pytest.skip("GPUREG_OLD_TRITON does not name a folder that holds Triton 3.6.0")
        paths.insert(0, os.environ["GPUREG_OLD_TRITON"])
    names = chosen_variants(old, capability)
    done = subprocess.run(
        [sys.executable, TESTS / "ahead_of_time.py", str(capability), *names],
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["variant"] for kernel in kernels} == set(names)
    assert not old or {kernel["triton"] for kernel in kernels} == {"3.6.0"}
    assert [kernel for kernel in kernels if kernel["tf32"] or kernel["float_atomics"]] == []
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > 99 * 1024] == []  # sm_89's limit
    assert [kernel for kernel in kernels if kernel["kernel"] == "_sgd" and kernel["lanes_may_differ"]] == []
    spilling = [kernel for kernel in kernels if kernel["spilled_bytes"]]
    assert [kernel for kernel in spilling if not VARIANTS[kernel["variant"]].may_spill] == []
