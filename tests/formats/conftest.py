from tests.formats.engine import engine  # noqa: F401
