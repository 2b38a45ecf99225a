"""ClickHouse's own HTTP protocol: inserts are buffered where that is faithful; the rest passes through."""
