"""`explain` shows every place that changes at once."""

from base64 import b64encode
from random import Random

import pytest

from keepwarm.tools.replay.filler import prose
from tests.cli.test_explain import RULES, chat, explained, run, save


def drifting(turn):
    return chat(turn, f"Now: 2026-12-31T09:0{turn}:00Z\n{RULES}Be {'abc'[turn] * 4}.\n{RULES}")


def offset(turn):
    return drifting(turn)["system"].index("Be ") + 3


@pytest.mark.parametrize("source", ["ledger", "captures", "log", "two files"])
def test_every_span_is_shown(command, tmp_path, source):
    requests, files = [drifting(0), drifting(1)], []
    if source == "log":
        files = [save(tmp_path / "log.jsonl", *requests)]
    elif source == "two files":
        files = [save(tmp_path / f"{n}.json", each) for n, each in enumerate(requests)]
    else:
        run(requests, capture=source == "captures")
    spans = explained(command, *files)["problems"][0]["spans"]
    assert [(span["offset"], span["kind"]) for span in spans] == [
        (20, "clock"),
        (offset(1), "other"),
    ]
    out = command("explain", *files)[1]
    assert f"Also at system, character {offset(1):,}" in out
    assert ("Be bbbb" in out) is (source != "ledger")


def test_under_stabilize_the_moved_clock_is_not_shown(command):
    run(map(drifting, range(3)), capture=True, stabilize=True)
    out = command("explain")[1]
    assert f"character {offset(2):,}" in out
    assert "Be cccc" in out
    assert "Now:" not in out


@pytest.mark.parametrize("capture", [False, True])
def test_unrelated_documents_are_not_compared_place_by_place(command, capture):
    def document(seed):
        return "\n\n".join(prose(200, (seed, n)).replace("\n", " ") for n in range(30))

    run([chat(turn, RULES + document(turn)) for turn in range(3)], capture=capture)
    out = command("explain")[1]
    assert "It differs in other places too" in out
    assert "Also at" not in out


@pytest.mark.parametrize("replacement", [None, 2])
def test_an_image_is_not_shown_as_base64(command, tmp_path, replacement):
    def data(seed):
        return b64encode(b"the same header" * 3 + Random(seed).randbytes(3000)).decode()

    def with_image(turn, seed):
        request = chat(turn)
        source = {"type": "base64", "media_type": "image/png", "data": data(seed)}
        images = [{"type": "image", "source": source}] if seed else []
        request["messages"][0]["content"] = [*images, {"type": "text", "text": "Look."}]
        return request

    log = save(tmp_path / "log.jsonl", with_image(3, 1), with_image(4, replacement))
    result = explained(command, log)
    excerpt = result["difference"] or result["problems"][0]["excerpt"]
    assert "[encoded data]" in excerpt["old"]
    assert data(1)[40:50] not in str(excerpt)


def test_notes_that_do_not_apply_are_left_out(command):
    run(map(chat, range(4)))
    out = command("explain")[1]
    assert "server tools" not in out
    assert "split" not in out
