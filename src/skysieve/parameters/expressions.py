"""Arithmetic on named parameters, as users write it. It is parsed, and never executed."""

import ast
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from skysieve.errors import InputError, suggest

MAX_LENGTH = 1000
MAX_DEPTH = 100

# A # would silently comment the rest out, so it becomes a syntax error.
SPELLINGS = str.maketrans({"^": "**", "\N{MINUS SIGN}": "-", "#": "$", "≤": "<=", "≥": ">="})

Values = Mapping[str, np.ndarray]
Term = Callable[[Values], Any]

FUNCTIONS: dict[str, np.ufunc] = {
    name: getattr(np, name)
    for name in ("sqrt", "exp", "log", "log10", "abs", "sin", "cos", "tan", "tanh")
} | {"min": np.minimum, "max": np.maximum}

OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
COMPARISONS: dict[type, np.ufunc] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
CLOSED: dict[type, np.ufunc] = {ast.Lt: np.less_equal, ast.Gt: np.greater_equal}


def _apply(function: np.ufunc, *terms: Term) -> Term:
    return lambda values: function(*(term(values) for term in terms))


class Expression:
    """A number, or with `condition` a truth value, in the parameters `names`.

    `where` says in errors which entry of the configuration this is. A `closed` condition also holds
    on its boundary.
    """

    def __init__(
        self, text: str, names: Iterable[str], where: str, condition: bool, closed: bool = False
    ) -> None:
        # Python's parser folds look-alike letters, such as the two mus.
        self._names = {unicodedata.normalize("NFKC", name): name for name in names}
        self._where, self._comparisons = where, COMPARISONS | (CLOSED if closed else {})
        if len(text) > MAX_LENGTH:
            raise InputError(f"{where} has {len(text)} characters; the limit is {MAX_LENGTH}.")
        source = " ".join(text.translate(SPELLINGS).split())
        try:
            tree = ast.parse(source, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InputError(f"{where}: cannot read {text[:80]!r} as a formula.") from None
        self._term = self._condition(tree, 0) if condition else self._number(tree, 0)

    def __call__(self, values: Values) -> np.ndarray:
        """Evaluate on arrays of one shape. Outside a function's domain it is NaN, or false."""
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._term(values), next(iter(values.values())).shape)

    def _condition(self, node: ast.expr, depth: int) -> Term:
        match node:
            case ast.Compare(left, operators, rest) if {*map(type, operators)} <= {*COMPARISONS}:
                sides = pairwise(self._number(side, depth + 1) for side in (left, *rest))
                terms = [
                    _apply(self._comparisons[type(operator)], *pair)
                    for operator, pair in zip(operators, sides, strict=True)
                ]
                join: np.ufunc = np.logical_and
            case ast.BoolOp(operator, parts):
                terms = [self._condition(part, depth + 1) for part in parts]
                join = np.logical_and if isinstance(operator, ast.And) else np.logical_or
            case _:
                raise InputError(f"{self._where} must be an inequality, such as 'a + b < 1'.")
        return lambda values: reduce(join, (term(values) for term in terms))

    def _number(self, node: ast.expr, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise InputError(f"{self._where} is nested more than {MAX_DEPTH} deep.")
        match node:
            case ast.Constant(int() | float() as value) if not isinstance(value, bool):
                number = np.float64(str(value))
                return lambda values: number
            case ast.Name(name) if name in self._names:
                return lambda values: values[self._names[name]]
            case ast.Name("pi"):
                return lambda values: np.pi
            case ast.Name(name):
                known = suggest(name, self._names.values())
                raise InputError(
                    f"{self._where}: {name!r} is not under [priors], or derived before it. {known}"
                )
            case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
                function, parts = OPERATORS[type(sign)], [operand]
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                function, parts = OPERATORS[type(operator)], [left, right]
            case ast.Call(ast.Name(name), parts, []) if name in FUNCTIONS:
                function = FUNCTIONS[name]
                if len(parts) != function.nin:
                    raise InputError(f"{self._where}: {name} takes {function.nin} argument(s).")
            case _:
                raise InputError(
                    f"{self._where}: a formula may hold only numbers, parameters, + - * / **, and "
                    f"{', '.join(FUNCTIONS)}."
                )
        return _apply(function, *(self._number(part, depth + 1) for part in parts))
