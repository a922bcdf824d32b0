"""Compiling the helpers of kernels only as far as LLVM's input.

Numba would optimise each and make machine code of it, with all that it calls. Only kernels are ever called,
so that would repeat their work at every level.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Unbuilt(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        """Without machine code there is no place to store an environment in."""
        return SimpleNamespace(set_env=lambda *_: None) if self._finalized else self._codegen


class HelperCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing, target, _Unbuilt(target.codegen(), "helper"), *rest)
