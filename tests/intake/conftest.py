from tests.intake.support import patient  # noqa: F401
