"""Coverage-guided fuzzing: `python -m tests.fuzz TARGET [libFuzzer options]`."""

import logging
import sys

import atheris

from tests.fuzz.draw import Draw

with atheris.instrument_imports(include=["keepwarm"]):
    from tests.fuzz.targets import TARGETS

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"Name a target: {', '.join(TARGETS)}.")
target = TARGETS[sys.argv.pop(1)]
logging.disable()
atheris.Setup(
    [sys.argv[0], "-len_control=0", "-max_len=400", *sys.argv[1:]], lambda data: target(Draw(data))
)
atheris.Fuzz()
