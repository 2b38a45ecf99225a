"""ClickHouse's input formats: where rows end, and which bodies may share an insert."""
