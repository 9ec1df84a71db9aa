"""`python -m tests.fuzz TARGET [SECONDS]` runs one target under atheris, until it finds something.

The input that it stopped at is saved in the current folder. The corpus grows in the temporary one.
"""

import sys
from pathlib import Path
from random import Random
from tempfile import gettempdir

import atheris

with atheris.instrument_imports(include=["refold"]):
    from tests.fuzz.targets import TARGETS
from tests.fuzz.mutating import Mutator

CAPS = ["-rss_limit_mb=1024", "-timeout=10", "-max_len=65536"]


def main(name=None, seconds=60):
    if name not in TARGETS:
        sys.exit(f"name one of: {', '.join(TARGETS)}")
    function, corpus = TARGETS[name]
    folder, mutate = Path(gettempdir(), f"refold-corpus-{name}"), Mutator(inputs := corpus())
    folder.mkdir(exist_ok=True)
    for number, data in enumerate(inputs):
        (folder / str(number)).write_bytes(data)

    def mutator(data, limit, seed):
        changed = mutate(data, Random(seed)) if seed % 4 else None
        return (changed or atheris.Mutate(data, limit))[:limit]

    options = [*CAPS, f"-max_total_time={seconds}", "-print_final_stats=1", "-verbosity=0"]
    atheris.Setup([name, *options, str(folder)], function, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
