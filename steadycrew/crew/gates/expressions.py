"""A gate's expression: Jinja's syntax, with comparisons that are right or that raise.

In plain Jinja "25000" is less than "5000", and a date never equals "2030-01-01". A gate that gets such a
thing wrong lets a call through unasked, so every comparison here goes through `comparisons.py`.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jinja2 import StrictUndefined, Template, Undefined, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from pydantic import BaseModel

from steadycrew.crew.gates import filters as gate_filters
from steadycrew.crew.gates.comparisons import (
    ARITHMETIC,
    FloatLiteral,
    as_condition,
    calculate,
    compare,
    number,
)
from steadycrew.crew.gates.values import (
    WRITTEN_AS_TEXT,
    Fields,
    StandIn,
    Unknown,
    for_gate,
    json_text,
    with_json_text,
)


def evaluate(source: str, **values: Any) -> bool:
    """Whether the gate `source` holds. If that can't be told this raises, and a person must be asked."""
    if _holds(source, values):
        return True
    # A tool's schema may have serializers, such as one that writes an enum by its name. The gate's author may
    # have had that form in mind, so the gate also asks if it holds for the serialized arguments.
    model = getattr(values.get("args"), "source", None)
    if isinstance(model, BaseModel):
        with suppress(Exception):
            return _holds(source, values | {"args": model.model_dump(by_alias=True, warnings=False)})
    return False


def parse(source: str) -> nodes.Expr:
    """The expression's syntax tree."""
    assignment = _JINJA.parse(f"{{% set result = {source} %}}").body[0]
    assert isinstance(assignment, nodes.Assign)
    assert isinstance(assignment.node, nodes.Expr)
    return assignment.node


def _holds(source: str, values: Mapping[str, Any]) -> bool:
    module = _as_template(source).make_module({name: for_gate(value) for name, value in values.items()})
    return bool(vars(module)["result"])


@functools.lru_cache(maxsize=1024)
def _as_template(source: str) -> Template:
    """A template that sets the variable `result` to the value of the rewritten expression."""
    assignment = nodes.Assign(nodes.Name("result", "store"), _Rewriter().visit(parse(source)))
    tree = nodes.Template([assignment])
    tree.set_lineno(1).set_environment(_JINJA)
    return _JINJA.from_string(tree)


def _filtered(node: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, list(arguments), [], None, None)


class _Rewriter(NodeTransformer):
    """Jinja's sandbox can intercept arithmetic, but not comparisons or truth tests. Make those filters."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Expr:
        """`a < b < c` is `a < b and b < c`."""
        self.generic_visit(node)
        lefts = [node.expr, *(operand.expr for operand in node.ops)]
        pairs = (
            _filtered(left, "_compare", nodes.Const(operand.op), operand.expr)
            for left, operand in zip(lefts, node.ops, strict=False)
        )
        return functools.reduce(nodes.And, pairs)

    def visit_Not(self, node: nodes.Not) -> nodes.Expr:
        return nodes.Not(_filtered(self.visit(node.node), "_condition"))

    def visit_And(self, node: nodes.And | nodes.Or) -> nodes.Expr:
        return type(node)(_filtered(self.visit(node.left), "_condition"), self.visit(node.right))

    visit_Or = visit_And

    def visit_CondExpr(self, node: nodes.CondExpr) -> nodes.Expr:
        self.generic_visit(node)
        node.test = _filtered(node.test, "_condition")
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        return nodes.Concat([_filtered(self.visit(part), "string") for part in node.nodes])

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Expr:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            node.node = _filtered(node.node, "_json_text")
        return node

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return _filtered(node, "_float_literal") if isinstance(node.value, float) else node


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ARITHMETIC)
    intercepted_unops = frozenset("+-")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return calculate(left, operator, right)

    def call_unop(self, context: Context, operator: str, arg: Any) -> Any:
        value = number(arg) if isinstance(arg, str) else arg
        result = -value if operator == "-" else value
        return FloatLiteral(result) if isinstance(arg, FloatLiteral) else result

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `args.items` is the argument called items, not the method of a dict.
        if isinstance(obj, dict) and attribute in obj:
            return _known(obj[attribute])
        if isinstance(obj, WRITTEN_AS_TEXT) and hasattr(str, attribute):
            return super().getattr(json_text(obj), attribute)
        if isinstance(obj, Fields | StandIn) and not hasattr(type(obj), attribute):
            return self._attribute_of_source(obj, attribute)
        return _known(super().getattr(obj, attribute))

    def _attribute_of_source(self, obj: Fields | StandIn, attribute: str) -> Any:
        """Read an attribute of the original object, such as an enum's `name` or a model's property.

        Methods are refused, since one could have effects: a path's `unlink` deletes a file.
        """
        found = super().getattr(obj.source, attribute) if obj.source is not None else Undefined()
        if isinstance(found, Undefined) or callable(found):
            return self.undefined(f'there is no "{attribute}"')
        return _known(for_gate(found))

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, dict):
            argument = _key_in(obj, argument)
        if isinstance(argument, str):
            return self.getattr(obj, argument)
        return _known(super().getitem(json_text(obj), argument))

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, str):
            args = with_json_text(args)
        elif isinstance(owner, dict) and args:
            args = (_key_in(owner, args[0]), *args[1:])
        elif isinstance(owner, list) and function.__name__ == "count":
            return sum(compare(item, "eq", args[0]) for item in owner)
        return _known(super().call(context, function, *args, **options))


def _key_in(mapping: dict[Any, Any], key: Any) -> Any:
    """The keys of JSON are text, so a date is looked up by its text."""
    return key if key in mapping else json_text(key)


def _known(value: Any) -> Any:
    """Return `value`, or raise if it can't be known before the tool runs."""
    return value.refuse() if isinstance(value, Unknown) else value


# The optimizer would work out constant parts by itself, and turn a `FloatLiteral` back into a float.
_JINJA = _Environment(undefined=StrictUndefined, optimized=False)
_JINJA.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)
gate_filters.install(_JINJA)
_JINJA.filters.update(
    _compare=compare, _condition=as_condition, _json_text=json_text, _float_literal=FloatLiteral
)
