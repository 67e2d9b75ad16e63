"""What a gate makes of values of every type. ASKS means that it raises, so that a person is asked."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from pathlib import Path
from uuid import UUID

import pytest
from pydantic import AnyUrl, BaseModel, Field, RootModel, SecretStr, computed_field

from steadycrew.crew.gates.expressions import evaluate
from steadycrew.crew.gates.values import NoHonestAnswer

ASKS = "asks"
D = Decimal
DAY, NOON = date(2030, 6, 1), datetime(2030, 6, 1, 12)
ID = "12345678-1234-5678-1234-567812345678"


class Kind(Enum):
    WIRE = "wire"
    CARD = "card"


class Level(IntEnum):
    LOW = 0
    HIGH = 9


class Order(BaseModel):
    total: Decimal
    kind: Kind = Kind.WIRE
    sender: str = Field("ann", alias="from")
    items: list[Decimal] = []

    @computed_field
    def gross(self) -> Decimal:
        return self.total * 2

    @property
    def large(self):
        return self.total > 100


@dataclass
class Line:
    price: Decimal
    day: date = DAY


ORDER = Order(total=D("900"), items=[D("9"), D("100")])
LINES = [Line(D("9")), Line(D("100"))]

NUMBERS = [
    ("a > b", D("25000"), "5000", True),
    ("a > b", D("9"), "5000", False),
    ("b < a", 25000, "5000", True),
    ("a > b", "25000", "5000", True),
    ("a > b", "9", " 5e3 ", False),
    ("a > b", 0.3, "0.3", False),
    ("a > 19.99", D("19.99"), None, False),
    ("a >= 0.1", D("0.1"), None, True),
    ("a < -0.3", D("-0.3"), None, False),
    ("a > b", D("19.99"), 19.99, ASKS),
    ("a > b", D("20"), 19.99, True),
    ("a == b", D("5000"), "5000.00", True),
    ("a != b", 7, "7", False),
    ("a != b", 7, "007", ASKS),
    ("a == b", "1.10", "1.1", False),
    ("a == 'all'", D("5"), None, False),
    ("10 < a < b", D("25"), "100", True),
    ("10 < a < b", D("250"), "100", False),
    ("a * 1.2 > b", D("100"), "119.5", True),
    ("a + b > 10", D("9.5"), 0.75, True),
    ("a > b * 2", 10001, "5000", True),
    ("a / b > 0.5", D("3"), "4", True),
    ("-a > 5", "-6", None, True),
    ("a + b > 50", "30", "30", ASKS),
    ("a * 2 > 'b'", "a", None, ASKS),
    ("a in [5, 6]", D("5.0"), None, True),
    ("a not in b", D("5"), ["5.00"], False),
    ("a is gt(b)", D("25000"), "5000", True),
    ("a is le b", "9", "10", True),
    ("a is divisibleby 5 and a is odd", "15", None, True),
    ("a is number", D("1"), None, True),
    ("a|int > 5", D("6.9"), None, True),
    ("a|float > b|float", D("25000"), "5000", True),
    ("a|int > 5000", "25,000", None, ASKS),
    ("a|float > 5000", None, None, ASKS),
    ("a|int(9) == 9", None, None, True),
    ("a|abs > 5", "-6", None, True),
    ("a|round(1) == 1.3", D("1.26"), None, True),
    ("a|max > 50", ["9", "100"], None, True),
    ("a|min == 9", [D("100"), 9.0, "50"], None, True),
    ("a|max > 50", [], None, ASKS),
    ("a|sum > b", [D("0.1"), 0.2, "5"], "5.29", True),
    ("a|sort|last == '100'", ["100", "9"], None, True),
    ("(a|dictsort(by='value')|last)[0] == 'x'", {"x": "100", "y": "9"}, None, True),
    ("a|select('>', b)|list|length == 1", [D("9"), D("100")], "50", True),
    ("a|selectattr('price', 'gt', b)|list|length == 1", LINES, "50", True),
    ("a|sum(attribute='price') == 109", LINES, None, True),
    ("(a|max(attribute='price')).price == 100", LINES, None, True),
    ("a|map(attribute='price')|max > b", LINES, "50", True),
    ("a|default(0) > b", D("100"), "50", True),
]
NO_ANSWER = [
    ("a > 5", float("nan"), None, ASKS),
    ("a != 5", D("NaN"), None, ASKS),
    ("a > b", 5, "NaN", ASKS),
    ("a|max > 5", [1, float("nan")], None, ASKS),
    ("a > 5", float("inf"), None, True),
    ("a > 5", None, None, ASKS),
    ("a is not none and a > 5", None, None, False),
    ("a > b", "25,000", "5000", ASKS),
    ("a > b", "$25,000", "$5,000", ASKS),
    ("a > b", D("5"), "unlimited", ASKS),
    ("a > b", "31/01/2030", "01/02/2030", ASKS),
    ("a|int > 5", "1e999999999", None, ASKS),
    ("a == true", "true", None, ASKS),
    ("a.missing == 1", {}, None, ASKS),
    ("a.missing in []", {}, None, ASKS),
    ("a is string", DAY, None, ASKS),
    ("a > b", {1, 2}, [1], ASKS),
    ("a is none", {"x": 1}, None, False),
    ("a.x is none", {"x": iter([1])}, None, ASKS),
]
TIMES = [
    ("a > '2030-01-01'", DAY, None, True),
    ("a == b", DAY, "2030-06-01", True),
    ("a in ['2030-06-01']", DAY, None, True),
    ("a == 'today'", DAY, None, False),
    ("a == '01/06/2030'", DAY, None, ASKS),
    ("a > '2030-01-01'", NOON, None, True),
    ("a >= '2030-06-01'", NOON, None, True),
    ("a > '2030-06-01'", NOON, None, ASKS),
    ("a > '2030-06-01 11:00'", NOON, None, True),
    ("a > '2030-06-01T11:00:00Z'", NOON, None, ASKS),
    ("a == b", NOON, NOON.replace(tzinfo=UTC), ASKS),
    ("a > '2030-06-01T13:00:00+02:00'", NOON.replace(tzinfo=UTC), None, True),
    ("a > b", "2030-06-01T12:00:00Z", "2030-06-01T13:00:00+02:00", True),
    ("a > '17:00'", time(9, 30), None, False),
    ("a > 'P9D'", timedelta(days=10), None, True),
    ("a > 5", timedelta(days=10), None, ASKS),
    ("(a - b).days > 30", DAY, "2030-01-01", True),
    ("a.year == 2030 and a.weekday() == 5", DAY, None, True),
    ("b[a] == 1 and b.get(a) == 1 and a in b", DAY, {"2030-06-01": 1}, True),
]
AS_TEXT = [
    ("a.startswith('2030-06') and a[:4] == '2030' and '-06-' in a", DAY, None, True),
    ("a.replace('-', '') == '20300601' and a|length == 10", DAY, None, True),
    ("a|string == '2030-06-01T12:00:00' and 'T12' in a ~ ''", NOON, None, True),
    ("a.endswith('.50') and a + ' EUR' == '1.50 EUR'", D("1.50"), None, True),
    ("a|join(',') == '2030-06-01,wire'", [DAY, Kind.WIRE], None, True),
    ("'900' in a|tojson and 'Decimal' not in a|string", ORDER, None, True),
    (f"a == '{ID}' and a.startswith('1234')", UUID(ID), None, True),
    ("a.startswith('/etc') and a.suffix == '.conf'", Path("/etc/a.conf"), None, True),
    ("a.exists()", Path("/etc/a.conf"), None, ASKS),
    ("'example' in a and a.host == 'example.com'", AnyUrl("https://example.com/a"), None, True),
    ("a == 'word'", SecretStr("word"), None, True),
    ("'T12' in a.values()|join", {"at": NOON}, None, True),
    ("a > 'm'", "zed", None, True),
]
STRUCTURES = [
    ("a == 'wire' and a != 'card' and a in ['wire'] and a is eq 'wire'", Kind.WIRE, None, True),
    ("a.value == 'wire' and a.name == 'WIRE' and a|upper == 'WIRE'", Kind.WIRE, None, True),
    ("a ~ '' == 'wire' and a.startswith('w') and b[a] == 1", Kind.WIRE, {"wire": 1}, True),
    ("a > '5' and a.name == 'HIGH' and a|string == '9'", Level.HIGH, None, True),
    ("not a", Level.LOW, None, True),
    ("a.total > b and a['total'] > b and a.get('total') > b", ORDER, "99", True),
    ("a['from'] == 'ann' and a.sender == 'ann' and 'from' in a", ORDER, None, True),
    ("a.items|max == 100 and a.gross == 1800 and a.large", ORDER, None, True),
    ("a.get('source', 1) == 1 and a.source is undefined", ORDER, None, True),
    ("a == {'price': '9', 'day': '2030-06-01'}", LINES[0], None, True),
    ("a == [1, 2]", (1, 2), None, True),
    ("a == ['card', 'wire'] and 'wire' in a", {Kind.WIRE, Kind.CARD}, None, True),
    ("a.wire > 5 and 'wire' in a", {Kind.WIRE: D("6")}, None, True),
    ("a['1'] == a[1]", {1: "x"}, None, True),
    ("a.count('2030-06-01') == 1", [DAY], None, True),
    ("a|sum > 5", RootModel[list[Decimal]]([D("6")]), None, True),
]


@pytest.mark.parametrize(("gate", "a", "b", "expected"), NUMBERS + NO_ANSWER + TIMES + AS_TEXT + STRUCTURES)
def test_a_gate_gives_the_right_answer_or_none(gate, a, b, expected):
    if expected == ASKS:
        with pytest.raises(Exception, match="."):
            evaluate(gate, a=a, b=b)
    else:
        assert evaluate(gate, a=a, b=b) is expected


def test_the_reason_for_asking_gives_away_no_value():
    with pytest.raises(ValueError, match="a number is needed") as raised:
        evaluate("args.amount > context.key", args={"amount": 5}, context={"key": "hunter2"})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "gate", ["not context.trusted", "0 if context.trusted else 1", "args.to in context.blocked"]
)
def test_text_that_only_looks_like_another_value_asks(gate):
    name = "ABCDEF78-1234-5678-1234-567812345678"
    with pytest.raises(NoHonestAnswer):
        evaluate(gate, args={"to": UUID(name)}, context={"trusted": "false", "blocked": [name]})
