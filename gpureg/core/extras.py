"""Optional packages, imported when a feature first needs them."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, which gpureg's `extra` installs, or raise an ImportError with the command."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        # Dask's collections have optional dependencies of their own.
        wanted = f'"{module.replace(".", "[", 1)}]"' if module.startswith("dask.") else package
        raise ImportError(
            f"This needs {module}, which could not be imported ({error}). Run pip install {wanted}, "
            f'or pip install ".[{extra}]" in a clone of gpureg.',
            name=package,
        ) from error
