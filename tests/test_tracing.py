"""Fits inside `torch.compile` and CUDA graphs."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpureg
from gpureg.core import backends
from gpureg.exact import gradients
from gpureg.inputs.spec import Spec


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def data(device, batch=3, n=9, d=2):
    X, y, _ = gpureg.make_regressions(batch, n, d, noise=1.0, seed=batch, device=device)
    X[0, 0], y[1] = torch.nan, torch.nan
    return [part.requires_grad_() for part in (X, y, y.new_full((n,), 2.0).cumsum(0), y.new_tensor(0.5))]


def layer(X, y, weights, ridge):
    fit = gpureg.fit(X, y, weights=weights, ridge=ridge, repair=False)
    differentiable = fit.params, fit.coef, fit.intercept, fit.predict(X[..., :3, :] + 1), fit.residuals(X, y)
    return *differentiable, fit.status, fit.ok, fit.rss, fit.r2, fit.n_obs, fit.sigma


def with_gradients(function, inputs):
    outputs = function(*inputs)
    loss = sum(output.nansum() for output in outputs if output.requires_grad)
    return outputs, [output.requires_grad for output in outputs], torch.autograd.grad(loss, inputs)


def assert_same(compiled, function, inputs):
    found, expected = with_gradients(compiled, inputs), with_gradients(function, inputs)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in found[2])


def test_one_graph_serves_every_size(compiled_target):
    counter = CompileCounterWithBackend("inductor" if compiled_target.name == "cuda" else "aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for sizes in [(3, 9, 2), (40, 17, 5)]:
        assert_same(compiled, layer, data(compiled_target.device, *sizes))
    assert counter.frame_count == 1


def test_inductor(compiled_target):
    def coef(X, y):
        return (gpureg.fit(X.mT, y, repair=False).coef,)

    X, y, *_ = data(compiled_target.device)
    assert_same(torch.compile(coef, fullgraph=True), coef, [X.detach().mT.contiguous().requires_grad_(), y])


CALLS = {
    "defaults": lambda X, y: gpureg.fit(X, y),
    "shared, time first": lambda X, y: gpureg.fit(
        X[2], y.T, axis=0, intercept=False, ridge=0.1, device=X.device
    ),
    "errors": lambda X, y: gpureg.fit(X, y, cov="HAC", lags=1, singular="min_norm", min_obs=4),
    "offsets": lambda X, y: gpureg.fit(X.flatten(0, 1), y.flatten(), offsets=torch.arange(4) * 9),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_options_in_one_graph(compiled_target, call):
    def outputs(X, y):
        fit = call(X, y)
        return fit.params, fit.rank, fit[2].coef, fit.stderr if call is CALLS["errors"] else fit.df_resid

    compiled = torch.compile(outputs, fullgraph=True, backend="aot_eager")
    assert_same(compiled, outputs, data(compiled_target.device)[:2])


def test_a_fit_leaves_and_enters_a_graph_without_gradients(compiled_target):
    X, y = (part.detach() for part in data(compiled_target.device)[:2])
    fit = torch.compile(lambda: gpureg.fit(X, y, repair=False), fullgraph=True, backend="eager")()
    predicted = torch.compile(lambda: fit.predict(X), fullgraph=True, backend="eager")()
    assert repr(fit) == repr(gpureg.fit(X, y))
    torch.testing.assert_close(predicted, gpureg.fit(X, y).predict(X), equal_nan=True)


def test_labels_run_between_graphs(compiled_target):
    def outputs(X, y):
        X, labels = 2 * X.flatten(0, 1), ["a", "b", "c"] * 9
        fit = gpureg.fit(X, y.flatten(), groups=labels)
        return fit.params, fit.predict(X, labels) + 1

    assert_same(torch.compile(outputs, backend="aot_eager"), outputs, data(compiled_target.device)[:2])


def test_a_graph_still_checks_offsets_and_ridge():
    X, y, _ = gpureg.make_regressions(1, 6, 1)
    status = torch.compile(
        lambda offsets, ridge: gpureg.fit(X[0], y[0], offsets=offsets, ridge=ridge).ok,
        fullgraph=True,
        backend="eager",
    )
    assert status(torch.tensor([0, 3, 6]), torch.tensor([1.0, -1.0])).tolist() == [True, False]
    with pytest.raises(ValueError, match="offsets"):
        status(torch.tensor([0, 9, 6]), torch.ones(2))


@pytest.mark.parametrize("keep_root", [0, 1])
def test_the_operator_declares_its_outputs(target, keep_root):
    X, y, _ = gpureg.make_regressions(3, 9, 2, device=target.device)
    spec = Spec(cov="HC0" if keep_root else None, repair=False)
    settings = [*spec.numbers(), 0, gradients._IN_PLACE, keep_root]
    arguments = (X.requires_grad_(), y, *[None] * 8, settings)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(torch.ops.gpureg.fit, arguments, test_utils=checks).values()) == {
        "SUCCESS"
    }


def test_gradients_do_not_load_the_compiler():
    code = (
        "import sys, gpureg; X, y, _ = gpureg.make_regressions(2, 5, 1);"
        "gpureg.fit(X, y.requires_grad_()).predict(X).sum().backward();"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=gpureg.__path__[0] + "/..")


class StaysOffTheHost(TorchDispatchMode):
    """On the meta device, which has no values to wait for: refuses copies to or from the host."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.check((arguments, options, result), function)
        return result

    @staticmethod
    def check(values, name):
        tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
        assert all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors), name


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((5, 9, 2), (5, 9)),
        ((300, 20), (900, 300)),
        ((3, 1, 300_000, 4), (3, 2, 300_000)),
        ((3, 50_000, 40), (50_000,)),
    ],
)
@pytest.mark.parametrize(
    "options", [{"ridge": 0.5}, {"cov": "HC3", "singular": "min_norm", "intercept": False}], ids=str
)
@pytest.mark.parametrize("kept_bytes", [0, 1 << 29])
def test_without_repair_nothing_waits_for_the_device(x_shape, y_shape, options, kept_bytes, monkeypatch):
    pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    launched = []

    def launch(kernel, *arguments, **named):
        StaysOffTheHost.check((arguments, named), kernel)
        launched.append(kernel.fn.__name__)

    for kind in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "run", launch)
    monkeypatch.setitem(backends._PACKAGES, "meta", backends._PACKAGES["cuda"])
    monkeypatch.setattr(backends, "obstacle", lambda device: None)
    monkeypatch.setattr(gradients, "_KEPT_BYTES", kept_bytes)
    shapes = x_shape, y_shape, y_shape[-1:], ()
    X, y, weights, ridge = inputs = [
        torch.empty(shape, device="meta", requires_grad=True) for shape in shapes
    ]
    with StaysOffTheHost():
        with_gradients(layer, inputs)
        fit = gpureg.fit(X, y, weights=weights, repair=False, **options)
        torch.autograd.grad(fit.residuals(X, y).sum(), inputs[:3])
    assert "_pull_back" in launched
    with pytest.raises(RuntimeError, match="meta"):  # the test can tell
        gpureg.fit(X, y, ridge=ridge)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("sizes", [(3, 9, 2), (50, 300, 20), (3, 300_000, 4)])
def test_cuda_graph(sizes):
    inputs, graph, side = data("cuda", *sizes), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # compiles the kernels, which a capture may not
        with_gradients(layer, inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        captured = with_gradients(layer, inputs)
    with torch.no_grad():
        inputs[0].mul_(2).add_(1)
    graph.replay()
    torch.testing.assert_close(captured, with_gradients(layer, inputs), equal_nan=True)


def test_pvalues_stay_in_one_graph(target):
    X, y, _ = gpureg.make_regressions(2, 9, 1, noise=1.0, device=target.device)

    def tests(X, y):
        result = gpureg.fit(X, y, cov="classical")
        return result.stderr, result.pvalue, result.log_pvalue

    compiled = torch.compile(tests, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(X, y), tests(X, y)))
