"""The projection where a cache matches by the token, so that a read can end inside a block."""

import json

import pytest

from benchmarks import shadow
from keepwarm.tools.replay.traffic import TextRequest, Traffic
from tests.support.calls import CHAT, gpt, text, user


def about_a_document(*, clock=True, apart=False, shared=True, gap=20):
    requests = []
    for number in range(30):
        now = f"Current time: 2026-12-31T10:{number * clock:02}:00Z\n"
        parts = text(3000, "report" if shared else f"report {number}"), text(40, f"ask {number}")
        content = [{"type": "text", "text": part} for part in parts] if apart else "".join(parts)
        body = gpt(user(content), model="gpt-4.1", system=now + text(2000))
        requests.append(TextRequest(number * gap, CHAT, json.dumps(body).encode()))
    return Traffic(requests, 4)


@pytest.mark.parametrize(
    ("shape", "least"),
    [
        ({"apart": True}, 0.6),
        ({"shared": False}, 0.2),
        ({"clock": False}, -0.01),
        ({"gap": 100_000}, -0.01),
    ],
    ids=["two blocks", "nothing shared", "nothing to repair", "expired"],
)
def test_the_saving_from_moving_a_clock_is_projected(shape, least):
    true, *claimed = shadow.savings(about_a_document(**shape), stabilize=True)
    assert claimed == pytest.approx([true] * 3, abs=0.03)
    assert true >= least


def test_a_document_inside_a_block_is_left_out_of_the_projection_until_a_bill_shows_it():
    true, in_shadow, _, fully_on = shadow.savings(about_a_document(), stabilize=True)
    assert 0.2 < in_shadow < true
    assert fully_on == pytest.approx(true, abs=0.03)
