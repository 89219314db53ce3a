"""The traffic that every release was given, to write its files."""

import gzip
import json
import sqlite3
from contextlib import closing

import keepwarm
from keepwarm.runtime.process import Runtime
from keepwarm.simulator import Simulator, ToolCall
from tests.released import asking
from tests.released.asking import MODELS, NOW, PAUSE, turn
from tests.support.calls import ANTHROPIC, CHAT, CONVERSE, RESPONSES, gpt, prepare, send, simulate

BUDGETS = {
    f"{who}_{unit}": 10**9 for who in ("session", "tenant", "day") for unit in ("tokens", "usd")
}
URLS = {
    "anthropic": ANTHROPIC,
    "converse": CONVERSE,
    "openai-chat": CHAT,
    "openai-responses": RESPONSES,
    "gemini": "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-pro:generateContent",
}


def run_traffic(clock, application, tenant, **settings):
    """Three slow conversations of four turns, and for the last a changed system prompt."""
    runtime = Runtime(keepwarm.Settings(budgets=BUDGETS, **settings), clock)
    engine, simulator = runtime.engine, Simulator(clock)
    for name in "ann", "bob", "eve":
        with keepwarm.hints(session=f"{application}-{name}", tenant=tenant):
            for number in range(4):
                simulate(engine, simulator, turn(application, name, number))
                until = clock() + PAUSE
                while (due := engine.next_ping_at()) is not None and due < until:
                    clock.set(max(due, clock()))
                    for ping in engine.due_pings():
                        send(ping, simulator)
                clock.set(until)
    with keepwarm.hints(session=f"{application}-eve", tenant=tenant):
        simulate(engine, simulator, turn(f"changed {application}", "eve", 4))
    simulate(engine, simulator, gpt(), CHAT)
    simulate(engine, simulator, gpt(model="unpriced-model"), CHAT)
    refused = prepare(engine, turn(application, "refused", 0))
    refused.start(429, {})
    refused.finish()
    runtime.close()


def save_conversation(dialect, path):
    script = iter(["Hello.", "A summary.", "Done.", ToolCall("find", {"to": "Oslo"})])
    simulator = Simulator(lambda: NOW, reply=lambda _: next(script))

    def ask(request):
        if dialect == "gemini":
            request = {"contents": request["contents"]}
        elif dialect == "anthropic":
            request |= {"max_tokens": 100}
        reply = simulator.respond(URLS[dialect], {}, json.dumps(request).encode())
        assert reply.status == 200, reply.body
        return json.loads(reply.body)

    chat = keepwarm.Conversation(
        asking.prompt(), model=MODELS[dialect], dialect=dialect, clock=lambda: NOW - 60
    )
    chat.say("Good morning.")
    chat.add(ask(chat.request()))
    chat.compact(ask(chat.compaction_request()))
    chat.remember("The customer prefers metric units.")
    chat.activate_skill("seats", "Offer a window seat.")
    for words in "What is left to do?", "Find flights to Tromsø.":
        chat.say(words)
        chat.add(ask(chat.request()))
    chat.save(path)


def keep(database, out):
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    (out / f"{database.name}.gz").write_bytes(gzip.compress(database.read_bytes(), mtime=0))
