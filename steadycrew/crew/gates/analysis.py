"""What can be told from a gate's text alone, before any call is made.

What these functions find becomes a warning, so when in doubt they find nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

from jinja2 import nodes

from steadycrew.crew.gates.comparisons import compare
from steadycrew.crew.gates.values import NoHonestAnswer

# ("args", "order", "total") stands for `args.order.total`.
Path = tuple[str, ...]
# A gate with more combinations of values than this isn't analysed.
_MOST_TRIALS = 2_000


def _walk(node: nodes.Node) -> Iterator[Any]:
    yield node
    yield from node.find_all(nodes.Node)


def _path(node: nodes.Node) -> Path | None:
    """The path that the node reads, or None if it is anything but a variable and its parts."""
    match node:
        case nodes.Name(name=name):
            return (name,)
        case (
            nodes.Getattr(node=owner, attr=name)
            | nodes.Getitem(node=owner, arg=nodes.Const(value=str(name)))
            | nodes.Call(node=nodes.Getattr(node=owner, attr="get"), args=[nodes.Const(value=str(name)), *_])
        ):
            start = _path(owner)
            return (*start, name) if start else None
    return None


def _constant(node: nodes.Node) -> Any:
    """The node's value, or None if that depends on the call."""
    match node:
        case nodes.Const(value=value):
            return value
        case nodes.Neg(node=nodes.Const(value=int(value) | float(value))):
            return -value
        case nodes.List(items=items) | nodes.Tuple(items=items):
            values = [_constant(item) for item in items]
            return None if None in values else values
    return None


def names_a_variable(gate: nodes.Expr) -> bool:
    return any(isinstance(node, nodes.Name) for node in _walk(gate))


def arguments_named(gate: nodes.Expr) -> list[Path]:
    """The paths below `args` that the gate reads, or tests for with `'name' in args`."""
    methods = [node.node for node in _walk(gate) if isinstance(node, nodes.Call)]
    paths = [_path(node) for node in _walk(gate) if not any(node is method for method in methods)]
    for node in _walk(gate):
        match node:
            case nodes.Compare(
                expr=nodes.Const(value=str(name)),
                ops=[nodes.Operand(op="in" | "notin", expr=nodes.Name(name="args"))],
            ):
                paths.append(("args", name))
    return list(dict.fromkeys(path[1:] for path in paths if path and path[0] == "args" and path[1:]))


def may_skip_arguments(gate: nodes.Expr) -> bool:
    """Whether the gate might do without an argument that it names, as `args.get('amount', 0) > 5` does."""
    return any(
        isinstance(node, nodes.And | nodes.Or | nodes.CondExpr | nodes.Test)
        or (isinstance(node, nodes.Filter) and node.name in ("default", "d"))
        or (isinstance(node, nodes.Getattr) and node.attr == "get")
        or (isinstance(node, nodes.Operand) and _path(node.expr) == ("args",))
        for node in _walk(gate)
    )


@dataclass(frozen=True)
class Comparison:
    """A comparison of a variable with a constant."""

    path: Path
    operator: str
    constant: Any
    # Whether the constant is on the left, as in `5 < args.amount`.
    flipped: bool

    @property
    def values(self) -> list[Any]:
        return self.constant if isinstance(self.constant, list) else [self.constant]

    @property
    def tests_equality(self) -> bool:
        """True for `x == 'a'`, `x in ['a', 'b']` and their opposites, but not for `x in 'ab'`."""
        if isinstance(self.constant, list):
            return self.operator in ("in", "notin") and not self.flipped
        return self.operator in ("eq", "ne")

    def holds(self, value: Any) -> bool:
        left, right = (self.constant, value) if self.flipped else (value, self.constant)
        return compare(left, self.operator, right)


def _links(node: nodes.Compare) -> Iterator[Comparison | None]:
    """Each comparison in a chain such as `1 < x < 5`, or None for one that is too hard to reason about."""
    sides = [node.expr, *(operand.expr for operand in node.ops)]
    for operand, (left, right) in zip(node.ops, pairwise(sides), strict=True):
        flipped = _path(left) is None
        variable, constant = (right, _constant(left)) if flipped else (left, _constant(right))
        path = _path(variable)
        if path is None or constant is None or any(isinstance(part, nodes.Call) for part in _walk(variable)):
            yield None
            continue
        link = Comparison(path, operand.op, constant, flipped)
        orders_numbers = type(constant) in (int, float) and operand.op not in ("in", "notin")
        plain = all(type(value) in (str, int, float) for value in link.values)
        yield link if orders_numbers or (link.tests_equality and plain) else None


def comparisons(gate: nodes.Expr) -> list[Comparison]:
    return [link for node in _walk(gate) if isinstance(node, nodes.Compare) for link in _links(node) if link]


def possible_answers(gate: nodes.Expr) -> set[bool]:
    """The answers that the gate can give. If there is only one, the gate is probably a mistake.

    Each variable is tried at, between and beyond the constants that it is compared with.
    """
    constants: dict[Path, list[Any]] = {}
    for comparison in comparisons(gate):
        constants.setdefault(comparison.path, []).extend(comparison.values)
    trials = {path: _worth_trying(values) for path, values in constants.items()}
    if math.prod(map(len, trials.values())) > _MOST_TRIALS:
        return {True, False}
    answers: set[bool] = set()
    for values in product(*trials.values()):
        answers |= _answers(gate, dict(zip(trials, values, strict=True)))
    return answers


def _worth_trying(constants: list[Any]) -> list[Any]:
    numbers = sorted({value for value in constants if not isinstance(value, str)})
    between = [(low + high) / 2 for low, high in pairwise(numbers)]
    # With no numbers to go beyond, a new object stands for any text that the gate doesn't name.
    beyond = [-math.inf, math.inf] if numbers else [object()]
    return [*dict.fromkeys(constants), *between, *beyond]


def _answers(node: nodes.Node, values: dict[Path, Any]) -> set[bool]:
    """The answers that `node` can give for these values. A part that we can't judge can give either."""
    match node:
        case nodes.And(left=left, right=right):
            return {all(pair) for pair in product(_answers(left, values), _answers(right, values))}
        case nodes.Or(left=left, right=right):
            return {any(pair) for pair in product(_answers(left, values), _answers(right, values))}
        case nodes.Not(node=inner):
            return {not answer for answer in _answers(inner, values)}
        case nodes.Const(value=value):
            return {bool(value)}
        case nodes.Compare():
            try:
                links = [{link.holds(values[link.path])} if link else {True, False} for link in _links(node)]
            except NoHonestAnswer:
                return {True, False}
            return {all(answers) for answers in product(*links)}
    return {True, False}
