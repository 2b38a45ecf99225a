"""Runs release 0.2.0, and stops each table's work for good at the step that its name stands for.

Only that release's Python can run this file. It also appends each statement that changed ClickHouse to a
journal, so that a test can bring an empty server to the state that goes with the data folder.
"""

import asyncio
import base64
import json
import os
import re

from sidecar.queue.cursor import CursorOwner

from sidecar.cli import main
from sidecar.clickhouse.client import Client
from sidecar.deadletters import handover, replay
from sidecar.model import ClickHouseError, Kind

CHANGES = re.compile(r"(INSERT INTO (?!FUNCTION)|CREATE |ALTER |DELETE )")
PAGE_LETTERS = 10


def is_searching(intent):
    return intent.search is not None and intent.landed and intent.doubt is not None


# The lane stops when ClickHouse has taken the insert of such an intent, before that is recorded.
AFTER_THE_INSERT = {
    "search_stride": lambda intent: is_searching(intent) and intent.search.suspects and intent.search.stride,
    "search_split": lambda intent: is_searching(intent) and intent.search.ceiling,
    "search_sample": lambda intent: intent.search and intent.search.sampling,
    "search_postponed": lambda intent: intent.first and intent.done,
    "search_views": lambda intent: intent.token,
    "search_deduped": is_searching,
    "merged_whole": lambda intent: intent.conversion and intent.conversion.merged,
    "merged_search": lambda intent: is_searching(intent) and intent.conversion and intent.conversion.merged,
    "merged_ahead": lambda intent: intent.merged,
    "body_split": lambda intent: is_searching(intent) and intent.conversion,
    "blocks_split": lambda intent: is_searching(intent) and intent.conversion,
    "cast_text": lambda intent: True,
    "cast_search": is_searching,
    "cast_binary": lambda intent: intent.conversion,
}

# The lane stops as soon as such an intent is recorded.
ONCE_RECORDED = {
    "search_suspects": lambda intent: is_searching(intent) and intent.search.bad and intent.search.suspects,
    "search_hint": lambda intent: is_searching(intent) and intent.search.singles,
    "search_letter_recorded": lambda intent: intent.landed and intent.diversion,
    "merged_letter_recorded": lambda intent: intent.conversion and intent.diversion,
}


def note(**entry):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(json.dumps(entry) + "\n")


async def stop(table, *, unconfirmed=False):
    note(stopped=table, unconfirmed=unconfirmed)
    await asyncio.Event().wait()


async def journaled(sending, statement, body, settings, encoding):
    entry = {
        "statement": statement,
        "body": base64.b64encode(body).decode(),
        "settings": dict(settings or {}),
        "encoding": encoding,
    }
    try:
        result = await sending
    except ClickHouseError as error:
        if error.failure.kind is Kind.VIEW:  # other tables may have the rows
            note(**entry, fails=True)
        raise
    if CHANGES.match(statement):
        note(**entry)
    return result


async def insert(self, statement, body, settings, encoding="", send=Client.insert):
    sending = send(self, statement, body, settings, encoding)
    if not body:
        return await sending
    return await journaled(sending, statement, body, settings, encoding)


async def query(self, sql, settings=None, send=Client.query):
    return await journaled(send(self, sql, settings), sql, b"", settings, "")


async def save(self, transition, *arguments, proceed=CursorOwner.save):
    table, saved = self._lane.key.table.name, self._saved
    has_inserted = self.value.delivered_total > saved.delivered_total
    if has_inserted and table in AFTER_THE_INSERT and AFTER_THE_INSERT[table](saved.intent):
        await stop(table, unconfirmed=True)
    if has_inserted and table == "replay_inserted" and saved.replayed[0] == 1:
        await stop(table, unconfirmed=True)
    if table == "search_letter_appended" and saved.intent and saved.intent.landed and saved.intent.diversion:
        await stop(table)
    await proceed(self, transition, *arguments)
    if table in ONCE_RECORDED and self.value.intent and ONCE_RECORDED[table](self.value.intent):
        await stop(table)


async def advance(self, old, new, proceed=replay.Replayer._advance):
    """Stops a replay at one of the steps of its second page."""
    table = self._lane.key.table.name
    page = new.page if new and new.done == PAGE_LETTERS else None
    if page and page.staged and table in ("replay_appended", "parked_returning"):
        await stop(table)
    result = await proceed(self, old, new)
    if page and table == "replay_recorded":
        await stop(table)
    if page and page.staged and table == "replay_staged":
        await stop(table)
    return result


async def commit(self, epoch, cursor, ordinal, proceed=handover.Handover._commit):
    """The store takes a table's second lot of letters, and that is never recorded."""
    table = self._stream.lane.key.table.name
    if table.startswith("taken_") and cursor.ordinal:
        await stop(table)
    await proceed(self, epoch, cursor, ordinal)


if __name__ == "__main__":
    Client.insert = insert
    Client.query = query
    CursorOwner.save = save
    replay.Replayer._advance = advance
    replay.PAGE_LETTERS = PAGE_LETTERS
    handover.Handover._commit = commit
    main()
