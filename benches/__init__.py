"""Benchmarks of gpureg against its peers. docs/benchmarks.md gives the commands and the method."""

import hashlib
import os
from pathlib import Path

ROOT = Path(__file__).parent.parent

# Numba's cache misses edits to a helper in another file, so tests and timings key it on the sources.
_sources = b"".join(
    path.read_bytes() for path in sorted((ROOT / "kernels").glob("**/*.py")) if "cuda" not in path.parts
)
os.environ.setdefault(
    "NUMBA_CACHE_DIR", str(ROOT / ".numba_cache" / hashlib.sha256(_sources).hexdigest()[:16])
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU
