"""ClickHouse's SQL, as far as the sidecar reads and writes it: tokens, INSERT statements and quoting."""
