"""Errors in the words and with the HTTP status that a ClickHouse server gives them."""

import re
from typing import Self

_STATUSES = {
    400: (6, 15, 25, 26, 27, 36, 38, 41, 44, 53, 62, 72, 117, 167, 168, 223, 321, 376, 427, 441, 675, 676),
    401: (194,),
    403: (192, 193, 497, 512, 516),
    404: (46, 47, 50, 56, 60, 63, 73, 78, 81, 115, 336, 511),
    408: (159,),
    501: (48,),
    503: (76, 209, 439),
}

# chdb wraps an error in its own code and name once for each layer that it passes through.
_CODE = re.compile(r"Code: (\d+)\. DB::\w*Exception: ")
_NAME = re.compile(r"\. \(([A-Z_\d]+)\)(?: \(version [^()\n]*\))?\s*\Z")
_STACK_TRACE = re.compile(r",? Stack trace \(when copying this message.*", re.DOTALL)
_UPLOAD = re.compile(
    r": \(in file/uri [^\n]*?uploads/[0-9a-f]{32}\)|: While executing File(?=: data for INSERT|$)"
    r"|: data for INSERT was parsed from file| FROM INFILE 'uploads/[0-9a-f]{32}'"
)


class EngineError(Exception):
    def __init__(self, code: int, text: str, name: str) -> None:
        super().__init__(f"Code: {code}. DB::Exception: {text}." + (f" ({name})" if name else ""))
        self.code = code

    @classmethod
    def from_chdb(cls, message: str) -> Self:
        """Drops what shows that the engine is embedded and that the data came from a file."""
        code, text, name = 1001, _STACK_TRACE.sub("", message), "STD_EXCEPTION"
        while opening := _CODE.match(text):
            code, text, name = int(opening[1]), text[opening.end() :], ""
            # The name is missing when chdb has cut the message at a zero byte that it quoted.
            if closing := _NAME.search(text):
                text, name = text[: closing.start()], closing[1]
        return cls(code, _UPLOAD.sub("", text), name)

    @property
    def status(self) -> int:
        return next((status for status, codes in _STATUSES.items() if self.code in codes), 500)
