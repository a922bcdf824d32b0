"""`Model`: what a call of `fit_frame` asks of a frame's columns."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..inputs import frames, terms
from ..inputs.design import columns_of
from ..inputs.formulas import of_formula
from ..results.values import TARGET


class Model(NamedTuple):
    terms: terms.Terms
    by: tuple[Hashable, ...]
    named: dict[str, tuple[Hashable, ...]]  # the columns of the options that take one for each row
    has_target_key: bool
    time_unit: str | None

    @property
    def wanted(self) -> list[Hashable]:
        others = (name for names in self.named.values() for name in names)
        return list(
            dict.fromkeys([*columns_of([*self.terms.targets, *self.terms.factors]), *self.by, *others])
        )


def _is_one(names: Any) -> bool:
    is_column = type(names).__name__ in ("Series", "ChunkedArray")
    return isinstance(names, str) or is_column or not isinstance(names, Iterable)


def _names(role: str, names: Any) -> tuple[Hashable, ...]:
    for name in names if isinstance(names, list | tuple) else [names]:
        if type(name).__name__ in ("Expr", "Expression") or "selectors" in type(name).__module__:
            raise TypeError(
                f"{role} must name columns, not hold an expression. Add the column first, as in "
                "df.with_columns(name=expression), and pass its name."
            )
    listed = (names,) if _is_one(names) else tuple(names)
    if not all(isinstance(name, str | int | np.integer) for name in listed):
        raise TypeError(
            f"{role} must name columns, not hold a {type(names).__name__}. Pass the column's name."
        )
    return listed


def _take_names(options: dict[str, Any], key: str, most: float) -> tuple[Hashable, ...]:
    """Take an option out, if it names up to `most` columns and is not itself a column."""
    value = options.get(key)
    is_listed = most > 1 and isinstance(value, list | tuple) and 0 < len(value) <= most
    if isinstance(value, str) or (is_listed and all(isinstance(name, str) for name in value)):  # type: ignore[union-attr]
        return _names(key, options.pop(key))
    return ()


def model_of(
    df: Any, formula: Any, y: Any, x: Any, by: Any, time_unit: Any, options: dict[str, Any]
) -> Model:
    """The options that name columns leave `options`, and a formula's intercept joins them."""
    for name in {"groups", "offsets", "axis"} & set(options):
        raise TypeError(f"fit_frame takes no {name}=. Name the key columns with by=.")
    keys = () if by is None else _names("by", by)
    mosts = {"weights": 1, "exposure": 1, "order": 1, "clusters": 3}
    if options.get("folds") is not None and not (
        isinstance(options["folds"], str) and options["folds"] == "loo"
    ):
        mosts["folds"] = 1
    named = {key: names for key, most in mosts.items() if (names := _take_names(options, key, most))}
    if isinstance(options.get("covariates"), list | tuple) and not options["covariates"]:
        del options["covariates"]
    covariates = _take_names(options, "covariates", np.inf)
    if formula is None and y is not None and x is not None:
        targets, features = _names("y", y), _names("x", x)
        if not targets:
            raise ValueError("y names no column. Pass the target's name, or a list of several.")
        written, has_target_key = terms.of_names(targets, features), not _is_one(y)
    elif isinstance(formula, str) and y is None and x is None:
        others = [*keys, *covariates, *(name for names in named.values() for name in names)]
        written, intercept = of_formula(
            formula, [name for name in frames.column_names(df) if name not in others]
        )
        if options.setdefault("intercept", intercept) != intercept:
            raise ValueError(
                "intercept= contradicts the formula. Leave it out; '0 +' in a formula means none."
            )
        has_target_key = len(written.targets) > 1
    else:
        raise TypeError("Pass either a formula, as in 'sales ~ price', or both y= and x=.")
    written = written.with_covariates(covariates)
    if twice := frames.repeated(own.name for own in (*written.targets, *written.factors)) + frames.repeated(
        keys
    ):
        raise ValueError(
            f"Column {twice[0]!r} is named twice. Name it once in y, x and covariates, and once in by."
        )
    if has_target_key and TARGET in keys:
        raise ValueError(f"Several targets add a key {TARGET!r}, and by has one too. Rename that column.")
    return Model(written, keys, named, has_target_key, time_unit)
