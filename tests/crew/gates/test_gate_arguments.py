"""A gate sees the arguments that the tool then gets, however the tool was made."""

import functools
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated

import pytest
from langchain_core.tools import BaseTool, InjectedToolArg, StructuredTool, Tool
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_validator,
    v1,
)

from steadycrew.crew.code.arguments import checked_arguments
from steadycrew.crew.code.tools import as_tool
from steadycrew.crew.gates.expressions import evaluate
from tests.support.provider import calls, say


class Kind(Enum):
    WIRE = "wire"
    CARD = "card"


class Order(BaseModel):
    total: Decimal


Cents = Annotated[Decimal, AfterValidator(lambda amount: amount * 100)]
GIVEN = {"amount": "25", "day": "2030-06-01", "order": {"total": 9}}
GOT = {"amount": Decimal(2500), "day": date(2030, 6, 1), "order": Order(total=9), "kind": Kind.WIRE}


def plain(amount: Cents, day: date, order: Order, kind: Kind = Kind.WIRE):
    return {"amount": amount, "day": day, "order": order, "kind": kind}


def open_ended(amount: Cents, day: date, order: Order, kind: Kind = Kind.WIRE, **more: Order):
    return plain(amount, day, order, kind)


class Payment(BaseModel):
    amount: Decimal
    day: date
    order: Order
    kind: Kind = Kind.WIRE

    @field_validator("amount")
    @classmethod
    def in_cents(cls, amount):
        return amount * 100


def with_schema(schema):
    return StructuredTool(name="pay", description="Pay", args_schema=schema, func=lambda **got: got)


@pytest.mark.parametrize(
    "tool",
    [
        as_tool(plain, "tools:pay"),
        as_tool(open_ended, "tools:pay"),
        as_tool(functools.partial(open_ended, kind=Kind.WIRE), "tools:pay"),
        with_schema(Payment),
    ],
)
@pytest.mark.parametrize("given", [GIVEN, GOT | {"amount": Decimal(25)}])
def test_arguments_have_their_types_and_defaults_and_have_been_through_validators(tool, given):
    assert checked_arguments(tool, given) == tool.invoke(dict(given)) == GOT
    with pytest.raises(ValueError, match="amount"):
        checked_arguments(tool, given | {"amount": "lots"})


def test_a_pydantic_1_schema_is_applied_too():
    class Line(v1.BaseModel):
        price: Decimal

    class Old(v1.BaseModel):
        line: Line
        fee: Decimal = Decimal(7)
        double = v1.validator("fee", allow_reuse=True)(lambda fee: fee * 2)

    tool, given = with_schema(Old), {"line": {"price": "25000"}, "fee": "1"}
    assert (args := checked_arguments(tool, given)) == tool.invoke(given)
    assert evaluate("args.line.price > '5000' and args.fee == 2", args=args)
    with pytest.raises(ValueError, match="line: field required"):
        checked_arguments(tool, {})


@pytest.mark.parametrize("name", ["amount", "sum", "total"])
def test_an_argument_is_found_by_its_name_and_its_alias(name):
    class Aliased(BaseModel):
        model_config = ConfigDict(populate_by_name=True)
        amount: Decimal = Field(alias="sum", validation_alias=AliasChoices("sum", "total"))

    args = checked_arguments(with_schema(Aliased), {name: "6"})
    assert evaluate("args.amount > 5 and args.sum > 5 and args.get('amount') and args|length == 1", args=args)


def test_validators_apply_beside_an_injected_argument_and_one_that_needs_it_makes_the_gate_ask():
    class Injected(Payment):
        rate: Annotated[int, InjectedToolArg]

    class Converted(Injected):
        @model_validator(mode="after")
        def convert(self):
            self.amount *= self.rate
            return self

    assert checked_arguments(with_schema(Injected), GIVEN) == GOT
    with pytest.raises(ValueError, match='no argument "rate"'):
        checked_arguments(with_schema(Injected), GIVEN | {"rate": 2})
    with pytest.raises(ValueError, match="validators of pay"):
        evaluate("args.amount > 3000", args=checked_arguments(with_schema(Converted), GIVEN))


def test_a_validator_that_changes_its_input_leaves_the_call_as_it_was():
    class Changing(BaseModel):
        amount: int

        @model_validator(mode="before")
        @classmethod
        def in_cents(cls, given):
            given["amount"] *= 100
            return given

    given = {"amount": 5}
    assert (checked_arguments(with_schema(Changing), given), given) == ({"amount": 500}, {"amount": 5})


def test_a_gate_written_for_a_serializers_form_asks_too():
    class Named(BaseModel):
        kind: Kind
        by_name = field_serializer("kind")(lambda self, kind: kind.name)

    for kind, asks in (("wire", True), ("card", False)):
        args = checked_arguments(with_schema(Named), {"kind": kind})
        assert (
            evaluate("args.kind == 'WIRE'", args=args) == evaluate("args.kind == 'wire'", args=args) == asks
        )


def test_a_tool_whose_arguments_nothing_converts_is_judged_by_what_it_is_given():
    class Undeclared(BaseTool):
        name: str = "pay"
        description: str = "Pay"

        def _run(self, dry_run: bool, amount: int = 5):
            return {"dry_run": dry_run, "amount": amount}

    given = {"dry_run": "false"}
    assert checked_arguments(Undeclared(), given) == Undeclared().invoke(given)
    schema = {"type": "object", "properties": {"day": {"type": "string"}, "fee": {"default": 1}, "any": True}}
    assert checked_arguments(with_schema(schema), {"day": GOT["day"]}) == {"day": GOT["day"], "fee": 1}
    single = checked_arguments(Tool("pay", str, "Pay"), {"tool_input": "25000"})
    assert evaluate("args.__arg1 > '5000' and args.tool_input > 5000", args=single)


async def test_a_decimal_over_a_limit_given_as_text_waits_and_one_under_it_is_paid(lab, provider):
    tools = '''
    from decimal import Decimal
    from ledger import note

    def pay(amount: Decimal):
        """Pay."""
        note("pay", amount=str(amount))
    '''
    crew = """
    agents: {billing: {tools: [tools:pay]}}
    policy: {tools: {pay: {approval: "args.amount > context.limit"}}}
    """
    await lab.serve(crew, {"tools.py": tools})
    provider.queue(calls(("pay", {"amount": 25000}), ("pay", {"amount": 9})), say("Done"))
    turn = await lab.send(context={"limit": "5000"})
    approval = await lab.approval(turn)
    assert approval.args == {"amount": 25000}
    await lab.client.reject(approval.id)
    await turn.result()
    assert [entry["amount"] for entry in lab.ledger("pay")] == ["9"]
