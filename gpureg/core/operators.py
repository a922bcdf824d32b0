"""Kernel calls as single steps that autograd can reverse and `torch.compile` need not look into."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .tracing import untraced

Step = Callable[..., tuple[Tensor, ...]]  # takes tensors or None, then a list of whole numbers


def records_gradients(*tensors: Tensor | None) -> bool:
    """Whether autograd must see a step on these inputs."""
    compiling = torch.compiler.is_compiling()
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.requires_grad and torch.is_grad_enabled():
            return True
        if not compiling and unpack_dual(tensor).tangent is not None:
            _no_forward_mode()
    # Inside torch.func, kernels can read no tensor but those that a Function has unwrapped.
    return not compiling and torch._C._are_functorch_transforms_active()


def _no_forward_mode(*_: Any) -> Any:
    raise NotImplementedError("gpureg has no forward-mode derivatives. Use backward() instead.")


def _no_vmap(*_: Any) -> Any:
    raise NotImplementedError(
        "gpureg cannot run under vmap. Pass the batch as leading axes of X and y, and take a Jacobian with "
        "torch.autograd.functional.jacobian."
    )


def _no_second_derivative(*_: Any) -> Any:
    raise NotImplementedError(
        "gpureg has first derivatives only. For a second derivative, solve with torch.linalg instead."
    )


def _custom_ops(name: str, step: Step, outputs_like: Step, n_inputs: int, n_outputs: int) -> list[Any]:
    """The step twice: for calls that never wait for the GPU, and for those that a CUDA graph must skip."""
    inputs = "".join(f"Tensor? input{number}, " for number in range(n_inputs))
    schema = f"({inputs}SymInt[] settings) -> ({', '.join(['Tensor'] * n_outputs)})"

    def as_in_schema(function: Step) -> Callable[..., Any]:
        return function if n_outputs > 1 else lambda *arguments: function(*arguments)[0]

    run, imitate = as_in_schema(step), as_in_schema(outputs_like)
    ops = [
        torch.library.custom_op(f"gpureg::{name}{suffix}", run, mutates_args=(), schema=schema, tags=tags)
        for suffix, tags in (("", ()), ("_waiting", (torch.Tag.cudagraph_unsafe,)))
    ]
    for op in ops:
        op.register_fake(imitate)
    return ops


def _function(name: str, step: Step, save: Callable[..., None], backward: Callable[..., Any]) -> Any:
    """The step outside `torch.compile`, where a custom op would import the whole compiler."""

    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        # Autograd forbids changing a view in place, and a large output is a view of NumPy's memory.
        return tuple(output.detach() for output in step(*arguments))

    methods: dict[str, Callable[..., Any]] = {
        "forward": forward,
        "setup_context": save,
        "backward": backward,
        "jvp": _no_forward_mode,
        "vmap": _no_vmap,
    }
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)


class Operator:
    """A step whose first output is differentiable, once, in its first `n_sources` inputs.

    `step(*inputs, settings)` gives contiguous tensors, and `outputs_like` the same without values.
    `reverse(gradient, *inputs, *outputs[kept], wanted, settings)` gives the contiguous gradient of each
    source, or None for one that is not `wanted`. Output `twin`, where it has the first one's shape, is that
    in another type, and differentiable too.
    """

    def __init__(
        self,
        name: str,
        step: Step,
        outputs_like: Step,
        reverse: Callable[..., Sequence[Tensor | None]] | None = None,
        *,
        n_inputs: int,
        n_sources: int = 0,
        n_outputs: int = 1,
        kept: Sequence[int] = (),
        twin: int = 0,
    ) -> None:
        step, reverse = untraced(step), None if reverse is None else untraced(reverse)
        self._step, self._n_sources = step, n_sources
        self._ops = _custom_ops(name, step, outputs_like, n_inputs, n_outputs)
        if reverse is None:
            self._function = _function(name, step, lambda *_: None, _no_second_derivative)
            return

        def reversed_step(gradient: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
            *saved, numbers = arguments
            found = reverse(gradient, *saved, numbers[:n_sources], numbers[n_sources:])
            return tuple(gradient.new_empty(0) if part is None else part for part in found)

        def gradients_like(gradient: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
            pairs = zip(arguments, arguments[-1][:n_sources], strict=False)
            return tuple(
                part.new_empty(part.shape) if wanted else gradient.new_empty(0) for part, wanted in pairs
            )

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            outputs = output if isinstance(output, tuple) else (output,)
            ctx.twin = twin if outputs[twin].ndim == outputs[0].ndim else 0
            ctx.mark_non_differentiable(*(own for k, own in enumerate(outputs) if k not in (0, ctx.twin)))
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*inputs[:-1], *(outputs[number] for number in kept))
            ctx.settings = inputs[-1]

        def backward_by(call: Step) -> Callable[..., Any]:
            def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
                gradient, other = given[0], given[ctx.twin] if ctx.twin else None
                if other is not None:
                    gradient = other if gradient is None else gradient + other
                gradients: list[Tensor | None] = [None] * (n_inputs + 1)
                if gradient is not None:
                    wanted = [int(flag) for flag in ctx.needs_input_grad[:n_sources]]
                    found = call(gradient, *ctx.saved_tensors, [*wanted, *ctx.settings])
                    gradients[:n_sources] = [part if wanted[k] else None for k, part in enumerate(found)]
                return tuple(gradients)

            return backward

        reverse_name, n_saved = f"{name}_backward", n_inputs + len(kept)
        reverse_function = _function(reverse_name, reversed_step, lambda *_: None, _no_second_derivative)
        reverse_ops = _custom_ops(reverse_name, reversed_step, gradients_like, 1 + n_saved, n_sources)
        self._function = _function(name, step, save, backward_by(reverse_function.apply))
        for op, reverse_op in zip(self._ops, reverse_ops, strict=True):
            op.register_autograd(backward_by(reverse_op), setup_context=save)
            reverse_op.register_autograd(_no_second_derivative)

    def __call__(
        self, inputs: Sequence[Tensor | None], settings: list[int], *, waits: bool
    ) -> tuple[Tensor, ...]:
        """Run the step. `waits` says whether it, or its reverse, may wait for the GPU."""
        if torch.compiler.is_compiling():
            outputs = self._ops[1 if waits else 0](*inputs, settings)
            return outputs if isinstance(outputs, tuple) else (outputs,)
        if records_gradients(*inputs[: self._n_sources]):
            return self._function.apply(*inputs, settings)
        return self._step(*inputs, settings)
