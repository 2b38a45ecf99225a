"""Requests that insert rows, in ClickHouse's protocol or to /v1/ingest."""

import random
from dataclasses import dataclass, replace

from sidecar.sql.quoting import quote_string
from tests.api.protocol.support import fate
from tests.differential.bodies import CONVERTED_FORMATS, TEXT_FORMATS, UNFINISHED, WITH_NAMES, encode, wrap
from tests.differential.changes import look
from tests.differential.columns import KEY, NESTED, NUMBER
from tests.differential.steps import Step
from tests.differential.tables import BREAKS_CONSTRAINT, BREAKS_VIEW
from tests.differential.values import SCALARS, array, bare, strings

_SETTINGS = [
    {"async_insert": 0, "wait_end_of_query": 1},
    {"input_format_defaults_for_omitted_fields": 0},
    {"input_format_csv_empty_as_default": 0},
    {"input_format_null_as_default": 0},
    {"input_format_with_names_use_header": 0},
    {"input_format_try_infer_datetimes": 0},
    {"input_format_json_try_infer_numbers_from_strings": 1},
    {"input_format_values_interpret_expressions": 0},
    {"date_time_input_format": "basic"},
    {"insert_deduplicate": 0},
    {"optimize_on_insert": 0},
    {"session_timezone": "Asia/Tokyo"},
    {"no_such_setting": 1},
]
_UNKNOWN_SETTING = 115
_UNCOMPRESSED = {f"output_format_{name}_compression_method": "none" for name in ("parquet", "arrow")}
FIRST_NUMBER = 5_500_000
"""Rows are numbered from here, so that a number can be told from all other values in a dead letter."""


def number_of(row):
    return int(row["n"].json.strip('"n'))


@dataclass(frozen=True)
class InsertRequest(Step):
    format: str
    names: tuple[str, ...]
    """Its column list. Without one it writes every column."""
    settings: dict
    rows: tuple[dict, ...] = ()
    style: int = 0
    unfinished: bool = False
    wrapping: int | None = None
    """Seeds how the request is put: where the statement is, and what compresses it."""

    async def through_sidecar(self, run):
        return await self._send(run, run.sidecar.url, run.buffered)

    async def directly(self, run, answer):
        """Sends what the table should have got: all of it, less what is to be a dead letter."""
        if answer != "buffered":
            own = await self._send(run, run.url, run.direct)
            return [] if own == answer else [f"the sidecar answered {answer}, and ClickHouse {own}"]
        refusal = await self._try(run)
        if refusal == _UNKNOWN_SETTING or (refusal and self.unfinished):
            return [f"the sidecar buffered a request that ClickHouse refuses with code {refusal}"]
        bad = self.rows if refusal else ()
        if refusal and not self._went_alone(run):
            bad = [row for row in self.rows if await replace(self, rows=(row,))._try(run)]
        good = replace(self, rows=tuple(row for row in self.rows if row not in bad))
        if refusal and good.rows and await good._try(run):
            run.comparable = False  # Its rows are refused only together, so any of them may be blamed.
        run.expect_letters(map(number_of, bad))
        if rest := tuple(row for row in good.rows if not run.is_excused(number_of(row))):
            await replace(self, rows=rest)._send(run, run.url, run.direct)
        return []

    def simpler(self):
        for row in self.rows if len(self.rows) > 1 else ():
            yield replace(self, rows=tuple(other for other in self.rows if other is not row))

    def but(self, **changes):
        return replace(self, unfinished=self.unfinished and "format" not in changes, **changes)

    def describe(self, schema):
        whole = self.format in CONVERTED_FORMATS
        notes = [
            f" with {self.settings}" * bool(self.settings),
            f", wrapping {self.wrapping}" * (self.wrapping is not None),
            ", shown here as JSON" * whole,
        ]
        return f"{self._statement(schema)}{''.join(notes)}\n{self._text(schema)}".rstrip()

    def _went_alone(self, run):
        """Whether it is one dead letter, as a body may be that goes alone: it could run into the next,
        ClickHouse is to look for a header in it, or its rows are not found one by one, as near a change.
        """
        opens_quote = self.format.startswith("TSV") and any(
            v.text in ("['", "{") for r in self.rows for v in r.values()
        )
        names_a_column = any(value.text == "n" for value in self.rows[0].values())
        has_header = self.format in ("CSV", "TSV") and (self.style == 3 or names_a_column)
        stays_whole = self.format == "JSON" or (self.format in CONVERTED_FORMATS and run.near_change)
        return (opens_quote or has_header or stays_whole) and all(
            run.letters_of(number_of(row)) for row in self.rows
        )

    async def _try(self, run):
        """The code with which a copy of the tables refuses it, or None."""
        settings = {name: value for name, value in self.settings.items() if "token" not in name}
        answer = await replace(self, settings=settings)._send(run, run.url, run.scratch)
        return answer if isinstance(answer, int) else None

    async def _send(self, run, url, database):
        """The request's fate, or None if its rows cannot be written in its format."""
        statement, body = self._statement(run.schema), self._text(run.schema).encode()
        if self.format in CONVERTED_FORMATS:
            structure = ", ".join(f"`{f.name}` {f.type.sql}" for f in self._fields(run.schema))
            source = f"format(JSONEachRow, {quote_string(structure)}, {quote_string(body.decode())})"
            reply = await run.sidecar.request(
                "POST", run.url, params=_UNCOMPRESSED, data=f"FROM {source} SELECT * FORMAT {self.format}"
            )
            if reply.status != 200:
                return None
            body = reply.body
        params, headers = {"query": statement}, {}
        if self.wrapping is not None:
            params, headers, body = wrap(random.Random(self.wrapping), statement, body)
        params |= self.settings | {"database": database.name, "distributed_foreground_insert": 1}
        if url == run.url and "insert_deduplication_token" in params:
            params["deduplicate_blocks_in_dependent_materialized_views"] = 1  # as the sidecar and 26.1 do
        elif url == run.url:
            params["insert_deduplicate"] = 0  # The sidecar does not drop equal blocks either.
            if await database.is_at_least("26.2"):
                params["deduplicate_insert"] = "disable"
        return fate(await run.sidecar.request("POST", url, params=params, headers=headers, data=body))

    def _fields(self, schema):
        writable = {field.name: field for field in schema.fields if field.writable}
        return [writable[name] for name in self.names or writable if name in writable]

    def _statement(self, schema):
        names = ", ".join(f"`{field.name}`" for field in self._fields(schema))
        return f"INSERT INTO t {f'({names}) ' if self.names else ''}FORMAT {self.format}"

    def _text(self, schema):
        form = "JSONEachRow" if self.format in CONVERTED_FORMATS else self.format
        text = encode(form, [field.name for field in self._fields(schema)], self.rows, self.style)
        return text.rstrip(";\n") + "\n" + UNFINISHED[form] if self.unfinished else text


class IngestRequest(InsertRequest):
    """JSON rows for /v1/ingest. Sent directly, they go there too, but are delivered at once."""

    async def through_sidecar(self, run):
        reply = await run.sidecar.post("t", self._text(run.schema).encode())
        return "buffered" if reply.status == 200 else reply.status

    async def directly(self, run, answer):
        rest = replace(self, rows=tuple(row for row in self.rows if not run.is_excused(number_of(row))))
        if not rest.rows:
            return []
        # The check refuses more than ClickHouse does. A row that it refuses wrongly is missed in the table.
        run.allow_letters(map(number_of, self.rows))
        await look(run.sidecar, run.direct)
        await run.sidecar.post(f"{run.direct.name}.t", rest._text(run.schema).encode(), wait=True)
        return [] if answer in ("buffered", 400) else [f"/v1/ingest answered {answer}"]

    def but(self, **changes):
        return self

    def describe(self, schema):
        return f"POST /v1/ingest?table=t\n{self._text(schema)}"


@dataclass(frozen=True)
class FillLookup(Step):
    """An insert into the table that views join. The sidecar holds it until an insert into `t` needs it."""

    async def through_sidecar(self, run):
        await self._send(run, run.sidecar.url, run.buffered)

    async def directly(self, run, answer):
        await self._send(run, run.url, run.direct)
        return []

    def describe(self, schema):
        return "INSERT INTO allowed VALUES (0), (2)"

    async def _send(self, run, url, database):
        await run.sidecar.request(
            "POST", url, params={"database": database.name}, data=self.describe(run.schema)
        )


def draw_inserts(rng, schema, count, first=FIRST_NUMBER):
    """Requests of a few shapes, so that most have neighbours to merge with."""
    is_mixed = rng.uses("order", 0.1)
    shapes = [_draw_shape(rng, schema) for _ in range(rng.choice([2, 3, 4] if is_mixed else [1, 1, 2, 3]))]
    inserts = []
    for number in range(first, first + 10 * count, 10):
        rows = [_draw_row(rng, schema, number + i) for i in range(rng.randint(1, 3))]
        # The sidecar reads each row as if it came alone, which ClickHouse does not do within one request.
        for column in schema.fields:
            for row in rows[1:] if column.infers_types else ():
                row.pop(column.name, None)
        insert, roll = rng.choice(shapes), rng.random()
        if roll < 0.15:
            rng.choice(rows).update(rng.choice(_faults(rng, schema, number + 9)))
        # Under this setting, the NULL that stands for a value that is left out is read like any other.
        if "input_format_null_as_default" in insert.settings and any(f.infers_types for f in schema.fields):
            del rows[1:]
        insert = replace(insert, rows=tuple(rows))
        if not isinstance(insert, IngestRequest):
            insert = replace(insert, style=rng.choice([0, 1, 2] * 3 + [3]), wrapping=rng.randrange(10**6))
            if 0.15 < roll < 0.2 and insert.format in UNFINISHED and insert.style != 3:
                insert = replace(insert, unfinished=True)
            elif 0.2 < roll < 0.27:
                # A client that sends a token, and then retries.
                insert = replace(insert, settings=insert.settings | {"insert_deduplication_token": number})
                inserts.append(insert)
        inserts.append(insert)
    return inserts


def draw_many_inserts(rng, schema):
    """More one-row requests of one shape than an insert may have partitions."""
    shape = _draw_shape(rng, schema)
    return [replace(shape, rows=(_draw_row(rng, schema, FIRST_NUMBER + n),)) for n in range(120)]


def _draw_shape(rng, schema):
    if rng.uses("ingest", 0.1):
        return IngestRequest("JSONEachRow", (), {})
    names = ()
    if rng.random() < 0.35:
        optional = [field.name for field in schema.fields if field not in (NUMBER, KEY, *NESTED)]
        names = ["n", "k", *rng.sample(optional, rng.randint(0, len(optional)))]
        rng.shuffle(names)
        if "hour" in names and "local" not in names and "local" in optional:
            names.append("local")  # docs/values.md lists the default that reads a column which is not listed.
    form = rng.choice(
        ["JSONEachRow", "Values", *TEXT_FORMATS, *TEXT_FORMATS, *WITH_NAMES, *CONVERTED_FORMATS]
    )
    settings = rng.choice(_SETTINGS) if rng.random() < 0.35 else {}
    if rng.uses("time_zones", 0.05):
        settings = {"session_timezone": rng.choice(["Asia/Tokyo", "America/New_York"])}
    return InsertRequest(form, tuple(names), settings)


def _draw_row(rng, schema, n):
    row = {"n": bare(n)[0]}
    for column in schema.fields:
        if column == NUMBER or column in NESTED:
            continue
        roll = rng.random() if column.name != "k" else 1
        if roll > 0.15:  # Else it is left out, or is NULL where the format cannot leave it out.
            row[column.name] = rng.choice(SCALARS) if roll < 0.17 else column.type.draw(rng)
    length = rng.randrange(3)
    row["nest.a"] = array(bare(*range(length)))
    if not rng.uses("uneven_nested", 0) or rng.random() < 0.8:
        row["nest.b"] = array(strings(*"xy"[:length]))
    return row


def _faults(rng, schema, n):
    """Changes that each make a row bad."""
    faults = [{"n": strings(f"n{n}")[0]}]
    if BREAKS_CONSTRAINT in schema.forbidden:
        faults += [{"k": bare(BREAKS_CONSTRAINT)[0]}] * 2
    if schema.has_refusing_view:
        faults += [{"k": bare(BREAKS_VIEW)[0]}] * 3
    if NESTED[0] in schema.fields and rng.uses("uneven_nested", 1):
        faults += [{"nest.a": array(bare(1, 2, 3))}] * 3
    return faults
