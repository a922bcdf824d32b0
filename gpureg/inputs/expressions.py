"""The expressions of a formula, such as `log(price + 1)`, on NumPy's arrays.

Their text is never run as Python, since a stored one may come from anyone. Only what is listed here is
understood, and each of those gives a row a value that no other row of new data can change.
"""

import ast
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..core.extras import require

_LARGEST_EXACT = 9e18  # safely within int64


def _numbers(value: Any) -> np.ndarray:
    return np.asarray(value, np.float64)


def _on_floats(function: Callable[..., Any], *values: Any) -> Any:
    return function(*map(_numbers, values))


def _on_integers(function: Callable[..., Any], *values: Any) -> Any:
    """Integers keep their digits, unless the result overflows or is undefined."""
    rough = _on_floats(function, *values)
    are_whole = all(np.asarray(value).dtype.kind == "i" for value in values)
    return function(*values) if are_whole and (abs(rough) < _LARGEST_EXACT).all() else rough


def _bits(value: Any) -> np.ndarray:
    if np.asarray(value).dtype.kind in "bi":
        return value
    numbers = _numbers(value)
    if (numbers != (whole := numbers.astype(np.int64))).any():
        raise ValueError("& and | take booleans or whole numbers. Put each comparison in brackets.")
    return whole


def _negated(value: Any) -> np.ndarray:
    if not np.isin(numbers := _numbers(value), (0, 1)).all():
        raise ValueError("~ takes booleans. Put the comparison in brackets.")
    return numbers == 0


def _where(condition: Any, *values: Any) -> np.ndarray:
    is_text = any(np.asarray(value).dtype.kind == "U" for value in values)
    return np.where(_numbers(condition), *(values if is_text else map(_numbers, values)))


_OPERATORS: dict[type, Any] = {
    ast.Add: partial(_on_integers, np.add),
    ast.Sub: partial(_on_integers, np.subtract),
    ast.Mult: partial(_on_integers, np.multiply),
    ast.Div: partial(_on_floats, np.divide),
    ast.FloorDiv: partial(_on_integers, np.floor_divide),
    ast.Mod: partial(_on_integers, np.mod),
    ast.Pow: partial(_on_floats, np.power),
    ast.USub: partial(_on_integers, np.negative),
    ast.UAdd: partial(_on_integers, np.positive),
    ast.BitAnd: lambda left, right: _bits(left) & _bits(right),
    ast.BitOr: lambda left, right: _bits(left) | _bits(right),
    ast.Invert: _negated,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_NUMPY = {
    1: "abs absolute sign sqrt cbrt square reciprocal exp exp2 expm1 log log2 log10 log1p floor ceil round "
    "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh deg2rad radians",
    2: "power minimum maximum hypot arctan2",
    3: "clip where",
}
_ARITIES = {name: count for count, names in _NUMPY.items() for name in names.split()}
_LEARNING = ("center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc")  # formulaic's, with a state
_CONSTANTS = {"np.pi": np.pi, "np.e": np.e}

State = dict[str, dict[str, Any]]  # of each call that learns from the data, by its text


def parsed(text: str) -> ast.expr:
    """A column's name may stand between backticks."""
    return ast.parse(re.sub("`([^`]*)`", lambda name: f"Q({name[1]!r})", text).strip(), mode="eval").body


def column_named(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return name
    return None


def columns_in(node: ast.AST) -> Iterator[str]:
    """The columns that an expression reads. One that is not understood is an error."""
    if (name := column_named(node)) is not None:
        yield name
    else:
        for operand in _step(node)[1]:
            yield from columns_in(operand)


def learns(text: str) -> bool:
    """Whether an expression takes a state from the data."""
    calls = (node.func for node in ast.walk(parsed(text)) if isinstance(node, ast.Call))
    return any(isinstance(call, ast.Name) and call.id in _LEARNING for call in calls)


def _step(node: ast.AST) -> tuple[Callable[..., Any], list[ast.expr]]:
    """What makes a node's value from the state and its operands' values; and those operands."""
    match node:
        case ast.Constant(int() | float() | str() as value):
            return lambda _: value, []
        case ast.Attribute() if ast.unparse(node) in _CONSTANTS:
            return lambda _: _CONSTANTS[ast.unparse(node)], []
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return lambda _, value: _OPERATORS[type(sign)](value), [operand]
        case ast.BinOp(left, between, right) | ast.Compare(left, [between], [right]) if (
            type(between) in _OPERATORS
        ):
            return lambda _, *values: _OPERATORS[type(between)](*values), [left, right]
        case ast.Call(ast.Name("I"), [operand], []):
            return lambda _, value: value, [operand]
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy"), name), operands, []) if (
            _ARITIES.get(name) == len(operands)
        ):
            function = _where if name == "where" else partial(_on_floats, getattr(np, name))
            return lambda _, *values: function(*values), operands
        case ast.Call(ast.Name(name), [operand, *_]) if name in _LEARNING:
            arguments, options = literal_arguments(node, skip=1)

            def transformed(state: State, value: Any) -> Any:
                own = state.setdefault(ast.unparse(node), {})
                return _transformed(name, _numbers(value), arguments, options, own)

            return transformed, [operand]
    raise ValueError(
        f"A formula cannot hold {ast.unparse(node)!r}. It takes arithmetic, comparisons, I, Q, C, "
        f"{', '.join(_LEARNING)}, and NumPy's {', '.join(_ARITIES)}. Add anything else as a column first."
    )


def literal_arguments(call: ast.Call, skip: int = 0) -> tuple[list[Any], dict[str, Any]]:
    try:
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        return [ast.literal_eval(argument) for argument in call.args[skip:]], options
    except ValueError:
        raise ValueError(
            f"The options of {ast.unparse(call)!r} must be written out, as numbers, text or lists of them."
        ) from None


def _transformed(
    name: str, values: np.ndarray, arguments: list[Any], options: dict[str, Any], state: dict[str, Any]
) -> Any:
    """A row that is not finite stays so, and has no part in the state that all the problems share."""
    transform = require("formulaic.transforms", "formula").TRANSFORMS[name]
    as_columns, finite = require("formulaic.utils.cast", "formula").as_columns, np.isfinite(values)
    if not (finite.any() or state):
        raise ValueError(f"{name}() in the formula has no complete row to learn from.")
    if name == "bs" and state and len(arguments) < 7 and "extrapolation" not in options:
        # One new row beyond the knots must not cost all the others their predictions.
        values = np.where(
            finite & (values != values.clip(state["lower_bound"], state["upper_bound"])), np.nan, values
        )
        finite = np.isfinite(values)
    # With no rows, splines would not tell their columns.
    own = values[finite] if finite.any() else np.array([state.get("lower_bound", 0.0)])
    result = as_columns(transform(own, *arguments, **options, _state=state))

    def spread(column: Any) -> np.ndarray:
        whole = values.copy()
        whole[finite] = np.asarray(column)[: len(own) * finite.any()]
        return whole

    if isinstance(result, dict):
        return {str(field): spread(column) for field, column in result.items()}
    return spread(result)


def evaluate(node: ast.AST, read: Callable[[str], np.ndarray], state: State) -> Any:
    """An array, a constant, or a dict of arrays for a basis. What `state` lacks is learnt from these rows."""
    if (name := column_named(node)) is not None:
        return read(name)
    function, operands = _step(node)
    values = [evaluate(operand, read, state) for operand in operands]
    try:
        with np.errstate(all="ignore"):
            return function(state, *values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The formula's {ast.unparse(node)!r} failed: {error}") from error
