"""Reads the bodies of /v1/ingest and checks their rows against a table, so that no value changes unseen."""
