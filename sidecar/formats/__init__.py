"""ClickHouse's input formats: where rows end, and which bodies may share an insert."""

from sidecar.formats.base import Format, Framed, FramingError, NotBufferable
from sidecar.formats.registry import get_format
from sidecar.formats.request import FramedRequest, frame_request

__all__ = [
    "Format",
    "Framed",
    "FramedRequest",
    "FramingError",
    "NotBufferable",
    "frame_request",
    "get_format",
]
