"""One spelling for each of ClickHouse's input formats, so that equal shapes compare equal."""

_PLAIN = """
    Arrow ArrowStream Avro AvroConfluent BSONEachRow CapnProto Form JSON JSONAsObject JSONAsString JSONColumns
    JSONColumnsWithMetadata JSONCompact JSONCompactColumns JSONEachRow JSONObjectEachRow JSONStringsEachRow
    LineAsString MsgPack MySQLDump Native Npy ORC Parquet Protobuf ProtobufList ProtobufSingle RawBLOB Regexp
    RowBinaryWithDefaults Template TemplateIgnoreSpaces TSKV Values
"""
_WITH_HEADERS = """
    CSV CustomSeparated CustomSeparatedIgnoreSpaces JSONCompactEachRow JSONCompactStringsEachRow RowBinary TSV
    TSVRaw
"""
_ALIASES = {"TabSeparated": "TSV", "TabSeparatedRaw": "TSVRaw", "Raw": "TSVRaw"}

_CANONICAL = {
    **{name.lower(): name for name in _PLAIN.split()},
    **dict.fromkeys(["ndjson", "jsonl", "jsonlines"], "JSONEachRow"),
    **{
        (alias + header).lower(): name + header
        for alias, name in ({name: name for name in _WITH_HEADERS.split()} | _ALIASES).items()
        for header in ["", "WithNames", "WithNamesAndTypes"]
    },
}


def canonical_format(name: str) -> str:
    """Resolves aliases and letter case: `tabseparated` is `TSV`. A name that is not known stays as it is."""
    return _CANONICAL.get(name.lower(), name) if name.isascii() else name
