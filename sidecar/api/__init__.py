"""The HTTP routes: ingest, ClickHouse's protocol, ops; and who is calling."""
