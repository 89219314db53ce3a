import json

import pytest

from tests.clients.upstream import Upstream, listening
from tests.support.calls import claude, gpt, text


@pytest.fixture
def upstream(monkeypatch):
    upstream = Upstream()
    with listening(upstream.answer) as url:
        for name, base in (("ANTHROPIC", url), ("OPENAI", f"{url}/gpt/v1")):
            monkeypatch.setenv(f"KEEPWARM_PROVIDERS__{name}__BASE_URL", base)
            monkeypatch.setenv(f"{name}_API_KEY", f"dummy-{name}")
        yield upstream


@pytest.fixture
def saved(tmp_path):
    def save(*requests):
        path = tmp_path / "requests.jsonl"
        path.write_text("\n".join(map(json.dumps, requests)))
        return path

    return save


def test_it_reports_what_was_written_and_then_what_was_there(command, upstream, saved):
    path = saved(claude() | {"messages": [], "stream": True})
    code, output, _ = command("warm", path, "--json")
    (result,) = json.loads(output)["requests"]
    assert (code, result["simulated"]) == (0, True)
    assert result["written"] == upstream.simulator.total().cache_write > 1500
    assert upstream.seen[0].headers["x-api-key"] == "dummy-ANTHROPIC"
    assert f"found {result['written']:,} tokens already cached" in command("warm", path)[1]


@pytest.mark.parametrize(
    "prefix",
    [
        {"model": "claude-sonnet-4-6", "system": text(2000)},
        {"model": "gpt-5.6", "instructions": text(2000)},
    ],
)
def test_the_messages_may_be_left_out(command, upstream, saved, prefix):
    code, output, errors = command("warm", saved(prefix))
    assert (code, errors) == (0, "")
    assert "wrote" in output


def test_the_files_own_url_is_not_used(command, upstream, saved):
    row = {"url": "http://127.0.0.1:1/elsewhere/chat/completions", "request": gpt()}
    code, output, _ = command("warm", saved(row))
    assert (code, upstream.seen[0].path) == (0, "/gpt/v1/chat/completions")
    assert "writes are not reported" in output


def test_a_prompt_that_was_not_cached_is_a_failure(command, upstream, saved):
    code, output, _ = command("warm", saved(claude(system=text(50))))
    assert code == 1
    assert "of 1,024 needed" in output


def test_a_refusal_ends_the_run(command, upstream, saved):
    upstream.refuse = lambda seen: 401
    code, output, _ = command("warm", saved(claude(), claude()))
    assert (code, len(upstream.seen)) == (1, 1)
    assert "Status 401" in output


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([gpt()], "line 2: Set OPENAI_API_KEY"),
        ([gpt(model="mystery")], "--provider"),
        ([claude() | {"messages": 5}], "line 2"),
        ([claude()] * 100, "more than 100"),
    ],
)
def test_nothing_is_sent_from_a_bad_file(command, upstream, saved, monkeypatch, more, message):
    monkeypatch.delenv("OPENAI_API_KEY")
    code, _, errors = command("warm", saved(claude(), *more))
    assert (code, upstream.seen) == (1, [])
    assert message in errors
