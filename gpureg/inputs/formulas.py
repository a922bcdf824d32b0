"""Formulas as `Terms`. formulaic parses them, and says which categories lose a level to earlier terms."""

import ast
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..core.extras import require
from . import expressions
from .design import Factor
from .terms import Given, Scoped, Terms

_PATSY_CONTRASTS = ("Treatment", "Sum", "Helmert", "Diff", "Poly")
_CONTRASTS = ("treatment", "SAS", "sum", "helmert", "diff", "poly", "custom")


def _contrasts(node: ast.expr | None) -> Any:
    transforms = require("formulaic.transforms", "formula").TRANSFORMS
    if node is None:
        return transforms["contr"].treatment()
    arguments, options = expressions.literal_arguments(node) if isinstance(node, ast.Call) else ([], {})
    match node.func if isinstance(node, ast.Call) else node:
        case ast.Name(name) if name in _PATSY_CONTRASTS:
            return transforms[name](*arguments, **options)
        case ast.Attribute(ast.Name("contr"), name) if name in _CONTRASTS:
            return getattr(transforms["contr"], name)(*arguments, **options)
    raise ValueError(
        f"C() has no contrast {ast.unparse(node)!r}. Use one of "
        f"{', '.join(f'contr.{name}' for name in _CONTRASTS)}, as in C(shop, contr.treatment('north'))."
    )


def _coding(contrasts: Any, name: Hashable, levels: list[Any], reduced: bool) -> tuple[np.ndarray, list[str]]:
    if reduced and len(levels) == 1:
        return np.empty((1, 0)), []
    matrix, pattern = (
        contrasts.get_coding_matrix(levels, reduced),
        contrasts.get_factor_format(levels, reduced),
    )
    fields = contrasts.get_coding_column_names(levels, reduced)
    return np.asarray(matrix, np.float64), [pattern.format(name=name, field=field) for field in fields]


def _factor(name: str, node: ast.expr) -> Factor:
    column = expressions.column_named(node)
    return Factor(name, column, ast.unparse(node) if column is None else None)


def _given(parsed: Any) -> Given:
    name, how = parsed.expr, parsed.eval_method.value
    if how == "literal":
        raise ValueError(f"The formula has the number {name} in a term. Write arithmetic as I({name} * x).")
    node = ast.Name(name) if how == "lookup" else expressions.parsed(name)
    named: dict[Any, Any] = {}
    match node:
        case ast.Call(ast.Name("C"), [data, *others], keywords):
            named = dict(zip(["contrasts"], others, strict=False)) | {own.arg: own.value for own in keywords}
            if len(others) > 1 or set(named) - {"contrasts", "levels"}:
                raise ValueError(
                    f"The formula's {name!r} has too many options. C takes contrasts and levels."
                )
            node = data
            named["is_categorical"] = True
    levels = None
    if "levels" in named:
        (levels,), _ = expressions.literal_arguments(ast.Call(ast.Name("levels"), [named["levels"]], []))
        is_listed = isinstance(levels, list | tuple) and all(map(np.isscalar, levels))
        if not is_listed or not 0 < len(levels) == len(set(levels)):
            raise ValueError(f"The levels of {name!r} must be a list that has each level once.")
    contrast = functools.partial(_coding, _contrasts(named.get("contrasts")))
    return Given(_factor(name, node), "is_categorical" in named, levels, contrast)


def _scoped(terms: list[list[int]], intercept: bool, kinds: list[bool]) -> list[Scoped]:
    """The rank of a term depends only on which factors are categorical, so two made-up rows tell it."""
    formulaic, pd = require("formulaic", "formula"), require("pandas", "formula")
    if not any(kinds):
        return [tuple((k, False) for k in term) for term in terms]
    rows = {f"f{k}": pd.Categorical([0, 1]) if kind else [0.0, 1.0] for k, kind in enumerate(kinds)}
    text = " + ".join([str(int(intercept)), *(":".join(f"f{k}" for k in term) for term in terms)])
    structure = formulaic.Formula(text).get_model_matrix(pd.DataFrame(rows)).model_spec.structure
    return [
        tuple((int(own.factor.expr[1:]), own.reduced) for own in scoped.factors)
        for term in structure
        for scoped in term.scoped_terms
        if scoped.factors
    ]


def of_formula(text: str, columns: Sequence[Hashable]) -> tuple[Terms, bool]:
    """The terms, and whether there is an intercept. A dot stands for those `columns` that are no target."""
    formulaic = require("formulaic", "formula")
    try:
        context = {"__formulaic_variables_available__": [name for name in columns if isinstance(name, str)]}
        formula = formulaic.Formula(text, _context=context)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(f"The formula cannot be read: {error}") from error
    sides = [getattr(formula, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides) or not sides[0]:
        raise ValueError(
            f"The formula {text!r} must have one ~ and no |, as in 'sales ~ price'. Pass groups as by=."
        )
    left, right = ([list(term.factors) for term in side if str(term) != "1"] for side in sides)  # type: ignore[union-attr]
    targets = [_given(term[0]) for term in left]
    if any(len(term) > 1 for term in left) or any(target.is_categorical for target in targets):
        raise ValueError(
            f"The targets of {text!r} must be numbers, with + between them. Write products in I()."
        )
    factors = list(dict.fromkeys(factor for term in right for factor in term))
    intercept = len(right) < len(formula.rhs)
    scoped = functools.partial(_scoped, [list(map(factors.index, term)) for term in right], intercept)
    return Terms(
        tuple(target.factor for target in targets), tuple(map(_given, factors)), scoped, True
    ), intercept
