import contextlib
import json
import random
import re

import pytest

from sidecar.model import Column
from sidecar.schema.checker import Checker
from sidecar.schema.options import Options
from sidecar.schema.rules import rule_for

USUAL = {
    "UUID": '"61f0c404-5cb3-11e7-907b-a6006ad3db%02d"',
    "UInt64": "99999999999999999%02d",
    "DateTime": '"2026-02-28 23:%02d:07"',
    "DateTime('Europe/Berlin')": '"2026-03-29T01:41:%02d+01:00"',
    "DateTime64(1)": '"2026-12-31T23:59:%02d.500Z"',
    "DateTime64(3)": '"2026-12-31T23:59:59.1%02dZ"',
}


def column_of(values):
    return "".join(f"\0{value}" for value in values).encode()


def is_json(value):
    with contextlib.suppress(ValueError):
        return json.loads(value) is not None


def mutated(dice, value):
    at = dice.randrange(len(value))
    return (
        value[:at] + dice.choice([*'0123456789af-:."TZ', "", "00"]) + value[at + dice.choice((0, 1, 1, 1)) :]
    )


@pytest.mark.parametrize("type_name", USUAL)
@pytest.mark.parametrize("truncate", [None, True])
def test_a_proof_holds_for_the_usual_spelling_and_never_for_a_value_that_the_pattern_refuses(
    type_name, truncate
):
    rule, dice = rule_for(type_name, Options(truncate_times=truncate), "UTC"), random.Random(8)
    usual = [USUAL[type_name] % number for number in (0, 17, 38, 59)]
    assert rule.proof(column_of(usual), len(usual))
    verdicts = set()
    for _ in range(3000):
        values, seed = list(usual), dice.random()  # where all values change, they change alike
        for index in range(4) if dice.random() < 0.3 else [dice.randrange(4)]:
            values[index] = mutated(random.Random(seed), values[index])
        if not all(map(is_json, values)):
            continue
        verdicts.add(proved := rule.proof(column_of(values), len(values)))
        assert not proved or all(re.fullmatch(rule.pattern, value) for value in values), values
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("type_name", "bad"),
    [
        ("UInt64", str(2**64)),
        ("UInt64", "010"),
        ("UUID", '"61f0c404-5cb3-11e7-907b-a6006ad3dbg0"'),
        ("DateTime", '"2026-02-29 23:00:07"'),
        ("DateTime", '"2026-02-28 23:60:07"'),
        ("DateTime64(1)", '"2026-12-31T23:59:59.510Z"'),
    ],
)
def test_one_bad_value_among_many_usual_ones_is_noticed(type_name, bad):
    checker = Checker([Column("v", type_name, "", "")], Options())
    rows = [f'{{"v":{USUAL[type_name] % number}}}\n' for number in range(60)]
    assert checker.clean("".join(rows).encode()).rows == 60
    rows[41] = f'{{"v":{bad}}}\n'
    assert checker.clean("".join(rows).encode()) is None
