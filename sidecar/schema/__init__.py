"""Reads the bodies of /v1/ingest and checks their rows against a table, so that no value changes unseen."""

from sidecar.schema.bodies import Swollen, UnsupportedType, may_be_clean
from sidecar.schema.checker import Checked, Checker, Reject, insert_settings
from sidecar.schema.options import Options
from sidecar.schema.pieces import Piece, cut, read_rows

__all__ = [
    "Checked",
    "Checker",
    "Options",
    "Piece",
    "Reject",
    "Swollen",
    "UnsupportedType",
    "cut",
    "insert_settings",
    "may_be_clean",
    "read_rows",
]
