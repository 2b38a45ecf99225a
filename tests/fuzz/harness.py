"""What the fuzz targets share. With atheris: `python -m tests.fuzz.NAME -max_total_time=60`."""

import random
import sys


def spell(data, words):
    """Low bytes stand for themselves and high ones for `words`.

    Coverage does not see inside a regex, so the fuzzer would hardly find the words by itself.
    """
    return b"".join(bytes([byte]) if byte < 128 else words[(byte - 128) % len(words)] for byte in data)


def samples(seed, count):
    """Seeded inputs for a target, with which the ordinary suite checks the same invariants."""
    rng = random.Random(seed)
    for _ in range(count):
        yield rng.randbytes(2) + bytes(rng.choices(range(128, 256), k=rng.randrange(10)))


def fuzz(check):
    import atheris

    for name, module in list(sys.modules.items()):
        if name.startswith(("sidecar.sql.", "sidecar.formats.", "__main__")):
            for function in _functions(module):
                atheris.instrument_func(function)
    atheris.Setup([sys.argv[0], "-max_len=80", "-len_control=10", "-timeout=10", *sys.argv[1:]], check)
    atheris.Fuzz()


def _functions(module):
    members = [
        member for member in vars(module).values() if getattr(member, "__module__", "") == module.__name__
    ]
    members += [method for cls in members if isinstance(cls, type) for method in vars(cls).values()]
    members = [getattr(member, "__wrapped__", member) for member in members]
    return [m for m in members if hasattr(m, "__code__") and m.__code__.co_filename == module.__file__]
