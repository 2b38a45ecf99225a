"""What a check or a reload reports."""

from typing import Literal

from msgspec import Struct

Severity = Literal["ok", "info", "warning", "error"]


class Finding(Struct, frozen=True):
    severity: Severity
    """In a check, an error keeps rows from being stored or delivered, and a warning may weaken a promise."""
    subject: str
    message: str
    remedy: str = ""


class Report(Struct, frozen=True):
    ok: bool
    findings: list[Finding]

    @classmethod
    def of(cls, findings: list[Finding]) -> "Report":
        return cls(all(finding.severity != "error" for finding in findings), list(dict.fromkeys(findings)))
