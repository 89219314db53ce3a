"""A clock at the head of the system prompt, against a real prefix cache."""

import json
import secrets

import openai
import pytest
from click.testing import CliRunner

import keepwarm
from keepwarm.cli import app
from tests.clients.test_llama_cpp import OPTIONS, chat, records, responses, turns  # noqa: F401
from tests.support.llama import need_llama, system_prompt


@pytest.mark.parametrize("ask", [chat, responses])
@pytest.mark.parametrize("stabilize", [False, True])
def test_a_clock_costs_the_cache_unless_it_is_moved(records, stabilize, ask):  # noqa: F811
    url, rules = need_llama(), system_prompt(secrets.token_hex(4))
    providers = {"local": {"base_url": url, "profile": "llama.cpp"}}
    settings = keepwarm.Settings(stabilize=stabilize, providers=providers)
    with openai.OpenAI(base_url=f"{url}/v1", **OPTIONS) as bare:
        client = keepwarm.wrap(bare, settings=settings)
        _, *later = [
            ask(client, f"Current time: {n + 10}:15:00\n{rules}", messages, stream=False)
            for n, messages in enumerate(turns())
        ]
    if stabilize:
        assert all(usage.hit_rate > 0.6 for usage in later)
        assert all(record.miss is None for record in records[1:])
    else:
        assert all(usage.hit_rate < 0.25 for usage in later)
        causes = {(record.miss.cause, record.miss.kind) for record in records[1:]}
        assert causes == {("system_changed", "clock")}


@pytest.mark.parametrize("capture", [False, True])
def test_explain_names_the_clock_and_only_a_capture_holds_text(capture, tmp_path, caplog):
    url, name = need_llama(), secrets.token_hex(8)
    providers = {"local": {"base_url": url, "profile": "llama.cpp"}}
    settings = keepwarm.Settings(capture=capture, providers=providers)
    caplog.set_level("DEBUG", "keepwarm")
    with openai.OpenAI(base_url=f"{url}/v1", **OPTIONS) as bare:
        client = keepwarm.wrap(bare, settings=settings)
        for n, messages in enumerate(turns()):
            system = f"Current time: {n + 10}:15:00\n{system_prompt(name)}"
            chat(client, system, messages, stream=False)
    keepwarm.flush()

    (problem,) = json.loads(CliRunner().invoke(app, ["explain", "--json"]).output)["problems"]
    assert (problem["cause"], problem["kind"], problem["calls"]) == ("system_changed", "clock", 2)
    assert (problem["path"], problem["offset"]) == ("messages[0].content", 15)
    shown = CliRunner().invoke(app, ["explain"]).output
    assert "(a clock)" in shown
    assert "Move the clock to the newest message" in " ".join(shown.split())
    assert ("+ Current time: 12:15:00" in shown) is capture

    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(path.suffix == ".gz" for path in files) is capture
    assert not any(name.encode() in p.read_bytes() for p in files if p.suffix != ".gz")
    assert name not in caplog.text
