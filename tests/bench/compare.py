"""The same traffic through the sidecar, and into ClickHouse in each of the other ways to insert."""

import statistics
from typing import NamedTuple

from tests.bench.loads import BULK, INGEST, SINGLE, WINDOWED, Load, table_names
from tests.bench.result import Result

SIDECAR, EARLIER = "Sidecar", "The earlier commit"
NO_WAIT = "Async inserts that do not wait"
_SETTINGS = {
    "Directly": "&async_insert=0",
    "Async inserts that wait": "&async_insert=1&wait_for_async_insert=1",
    NO_WAIT: "&async_insert=1&wait_for_async_insert=0",
}
_EVERY_WAY = (EARLIER, *_SETTINGS)


class Traffic(NamedTuple):
    title: str
    load: Load
    others: tuple[str, ...] = ()
    """The ways that the sidecar is compared with."""
    is_slow: bool = False
    """Its rows take far longer to deliver than to send, so it has one turn."""


TRAFFIC = {
    "single": Traffic("1 JSON row", SINGLE, _EVERY_WAY),
    "keyed": Traffic("1 JSON row with an `Idempotency-Key`", SINGLE._replace(keyed=True), (NO_WAIT,)),
    "rowbinary": Traffic("1 RowBinary row", SINGLE._replace(form="RowBinary"), tuple(_SETTINGS)),
    "checked": Traffic("1 JSON row on `/v1/ingest`", SINGLE._replace(target=INGEST)),
    "windowed": Traffic(
        "1 JSON row, into a table with a window", SINGLE._replace(table=WINDOWED, new_ids=True)
    ),
    "parquet": Traffic("10 Parquet rows", Load(10, 8, form="Parquet"), ("Directly", NO_WAIT), is_slow=True),
    "spread": Traffic("1 JSON row, over 100 tables", SINGLE._replace(tables=100), _EVERY_WAY),
    "bulk": Traffic("1,000 JSON rows", BULK, _EVERY_WAY),
    "bulk-rowbinary": Traffic("1,000 RowBinary rows", BULK._replace(form="RowBinary"), tuple(_SETTINGS)),
    "bulk-native": Traffic("1,000 Native rows", BULK._replace(form="Native"), ("Directly", NO_WAIT)),
    "bulk-checked": Traffic("1,000 JSON rows on `/v1/ingest`", BULK._replace(target=INGEST)),
    "bulk-csv": Traffic("1,000 CSV rows on `/v1/ingest`", BULK._replace(target=INGEST, form="CSV")),
}
_TARGETS = [
    ("keyed", "single", SIDECAR, 0.7),
    ("rowbinary", "single", SIDECAR, 0.8),
    ("bulk-rowbinary", "bulk", SIDECAR, 1),
    ("spread", "spread", EARLIER, 1.5),
    ("spread", "spread", NO_WAIT, 1),
    ("single", "single", EARLIER, 1),
    ("bulk", "bulk", EARLIER, 1),
]
"""The sidecar under one traffic, the traffic and the way that it is held against, and the least ratio."""


async def compare(rig, options):
    """A shared machine's speed drifts, so each turn goes through every traffic."""
    chosen = {name: TRAFFIC[name] for name in options.traffic or TRAFFIC}
    async with rig.sidecar() as ours, rig.sidecar(earlier=True) as earlier:
        measures = []
        for traffic in chosen.values():
            for table in table_names(traffic.load) if traffic.load.tables > 1 else ():
                await rig.new_table(table)
            measures.append((traffic, SIDECAR, await rig.warmed(ours, traffic.load)))
            if EARLIER in traffic.others:
                measures.append((traffic, EARLIER, await rig.warmed(earlier, traffic.load)))
        for turn in range(options.turns):
            for (title, load, _, is_slow), way, measure in measures:
                if not (is_slow and turn):
                    rig.ways[title, load.rows_each, way].append(await measure())
    # The other ways have one turn each. They go last, so that no sidecar pays for removing their many parts.
    for title, load, others, _ in chosen.values():
        for way in filter(_SETTINGS.__contains__, others):
            direct = load._replace(settings=_SETTINGS[way])
            rig.ways[title, load.rows_each, way].append(await rig.sample(direct))

    def median(name, way):
        title, load, *_ = TRAFFIC[name]
        return statistics.median(sample.rate for sample in rig.ways[title, load.rows_each, way])

    for name, other, way, target in _TARGETS:
        if {name, other} <= chosen.keys():
            against = TRAFFIC[other].title if way == SIDECAR else way.lower()
            yield Result(
                f"{TRAFFIC[name].title}, against {against}", median(name, SIDECAR), median(other, way), target
            )
