"""Reads a body at once, where the sidecar reads it a piece at a time."""

import math

from sidecar.schema.pieces import joined, read_in_pieces


def read_rows(body, content_type, options, columns, max_bytes=math.inf):
    pieces, options = read_in_pieces(body, content_type, options, columns, max_bytes)
    return joined(pieces), options
