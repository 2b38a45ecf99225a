"""Takes apart what is written as a call: a type such as `Map(String, UInt8)`, or a table's engine."""

from sidecar.sql.lexer import TokenKind, tokenize


def split_call(text: str) -> tuple[str, list[str]]:
    """`Map(String, Array(UInt8))` as `Map` and the text of its two arguments.

    Whatever follows the closing parenthesis, such as an engine's SETTINGS, is left out.
    """
    name, _, rest = text.partition("(")
    source = rest.encode()
    arguments = []
    depth = start = 0
    for token in tokenize(source):
        if token.text in (b",", b")") and not depth:
            arguments.append(source[start : token.start].decode().strip())
            start = token.end
        depth += (token.text in (b"(", b"[")) - (token.text in (b")", b"]"))
        if depth < 0:
            break
    return name.strip(), [argument for argument in arguments if argument]


def split_label(argument: str) -> tuple[str | None, str]:
    """The name, if any, and the rest of a tuple's `name Type`, an enum's `'name' = 1` or `setting=1`.

    A name may have dots, as the typed path `a.b UInt8` of JSON has. Raises ValueError if it is not UTF-8.
    """
    source = argument.encode()
    tokens = tokenize(source)
    parts = [next(tokens)]
    while (following := next(tokens, None)) and following.text == b".":
        parts.append(next(tokens, following))
    if not following or following.text == b"(":
        return None, argument
    rest = source[following.end if following.text == b"=" else following.start :]
    return ".".join(part.value() for part in parts), rest.decode().strip()


def unquote(text: str) -> str:
    """What a string literal or a name stands for. Raises ValueError for anything else."""
    token = next(tokenize(text.encode()), None)
    if not token or token.kind not in (TokenKind.STRING, TokenKind.NAME, TokenKind.WORD):
        raise ValueError(f"{text!r} is neither a string nor a name")
    return token.value()
