import random

import pytest

from tests.fuzz.draw import Draw
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_short_seeded_run_finds_nothing(name):
    for seed in range(400):
        TARGETS[name](Draw(random.Random(seed).randbytes(400)))
