"""Random programs get the same replies through a sidecar as directly, and leave the same tables."""

from collections import Counter

from tests.differential.cases import shrink
from tests.differential.program_rig import ProgramRig
from tests.differential.programs import Program, Request, draw_program

SEEDS = range(10)


async def test_every_reply_and_table_is_the_same(shard_engines, nats_server):
    rig, totals = ProgramRig(shard_engines[0], nats_server), Counter()
    for seed in SEEDS:
        outcome = await rig.play(draw_program(seed))
        assert not outcome.differences, (
            f"cut it down with: python -m tests.differential --only programs --first {seed} --seeds 1"
        )
        totals += outcome.counts
    assert totals["met held rows"] > len(SEEDS)
    assert all(totals[kind] for kind in ("read", "copy", "delete", "swap", "maintain", "view", "route"))
    assert not totals["programs cut short"]


async def test_a_read_that_misses_rows_is_found_and_cut_down(shard_engines, nats_server):
    rig = ProgramRig(shard_engines[0], nats_server, server={"flush_before_reads": False})
    create = Request("create", "CREATE TABLE a (n UInt64, k UInt8, v UInt8) ENGINE = MergeTree ORDER BY n")
    insert = Request("insert", "INSERT INTO a (n) VALUES (1)")
    read = Request("read", "SELECT count() FROM a")
    program = Program((create, insert, read, Request("delete", "TRUNCATE TABLE a")))

    program, outcome = await shrink(program, await rig.play(program), rig.play, tries=6)
    assert program.requests == (create, insert, read)
    assert "gave b'0\\n' through the sidecar, and b'1\\n' directly" in outcome.differences[0]
