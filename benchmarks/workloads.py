"""The cost benchmark's workloads: real programs, other real runs, and generated traffic.

A generator yields (seconds, session, Chat request). Sizes are in tokens of 4 bytes.
"""

import random
from datetime import UTC, datetime
from functools import cache, partial
from itertools import accumulate, chain, pairwise, product

from msgspec.json import encode
from msgspec.structs import replace

from benchmarks.made_up import Counted, traffic_from
from keepwarm.simulator.clock import START
from keepwarm.simulator.requests import home_url, usual_dialect
from keepwarm.simulator.translate import from_chat
from keepwarm.tools.replay.filler import prose
from keepwarm.tools.replay.traffic import TextRequest, Timetable, Traffic
from tests.support.data import captured, workload
from tests.support.workloads import as_chat, timeline

BYTES_PER_TOKEN = 4
CLAUDE, GPT = "claude-sonnet-4-6", "gpt-5.6"
DAY = 86_400
SHRINK = 8
SHARED_TOOLS = 10_000  # tokens that open every session of the timing trace


def text(tokens, *seed, opening=""):
    return opening + prose(tokens * BYTES_PER_TOKEN - len(opening), seed)


def said(role, *blocks):
    parts = [{"type": "text", "text": block} for block in blocks]
    return {"role": role, "content": blocks[0] if len(blocks) == 1 else parts}


def one_shots(count, gap):
    system = said("system", text(13_900, "instructions"))
    for n in range(count):
        yield n * gap, f"call-{n}", {"messages": [system, said("user", text(2000, "input", n))]}


def documents():
    for n in range(200):
        asked = said("user", text(12_000, "document", n // 10), text(25, "question", n))
        yield n * 10, f"document-{n // 10}", {"messages": [asked]}


def per_customer():
    rng, times = random.Random(1), Timetable()
    rules = text(4200, "support rules")[:-1] + "\n"
    for n in range(200):
        facts = (
            f"Customer number: {rng.randrange(10**7):07}\n"
            f"Plan: {rng.choice(['Basic', 'Plus', 'Business'])}, since {rng.randint(2015, 2026)}\n"
            f"Balance: ${rng.uniform(0, 900):.2f}\nNotes: "
        )
        system = said("system", rules + text(200, "customer", n, opening=facts))
        session = f"customer-{n}"
        yield times.next(session), session, {"messages": [system, said("user", text(100, n))]}


def _chats(head):
    """12 chats of 12 turns. `head(seconds)` gives a call's system text and its tools."""
    times, rows = Timetable(), []
    for chat in range(12):
        session, history = f"chat-{chat}", []
        for turn in range(12):
            at = times.next(session)
            system, tools = head(at)
            history.append(said("user", text(80, "user", chat, turn)))
            rows.append((at, session, {**tools, "messages": [said("system", system), *history]}))
            history.append(said("assistant", text(300, "assistant", chat, turn)))
    return _in_order(rows)


def clock_chats():
    def head(at):
        # Calls of different chats fall in one second here, which real ones rarely do.
        now = datetime.fromtimestamp(START + at + rng.random(), UTC)
        line = f"Current time: {now.isoformat(timespec='milliseconds')}\n"
        return text(4200, "assistant rules", opening=line), {}

    rng = random.Random(2)
    return _chats(head)


def shuffled_tools():
    def tool(n):
        schema = {"type": "object", "properties": {"query": {"type": "string"}}}
        name = f"lookup_{n:02}"
        bare = len(encode({"name": name, "description": "", "input_schema": schema}))
        about = prose(340 * BYTES_PER_TOKEN - bare, name).replace("\n", " ")
        function = {"name": name, "description": about, "parameters": schema}
        return {"type": "function", "function": function}

    rng, tools = random.Random(3), [tool(n) for n in range(20)]
    return _chats(lambda _: (text(4200, "assistant rules"), {"tools": rng.sample(tools, 20)}))


def string_documents():
    rng, at = random.Random(4), 0
    for n in range(300):
        at += rng.uniform(5, 15)
        prompt = f"{text(9000, 'report', n // 10)}\nQuestion: {text(30, 'asked', n)}"
        yield at, f"report-{n // 10}", {"messages": [said("user", prompt)]}


def string_examples():
    examples = text(2500, "examples")
    for n in range(300):
        prompt = f"{examples}\nInput: {text(150, 'case', n)}\nAnswer with one label."
        yield n * 10, f"case-{n}", {"messages": [said("user", prompt)]}


def string_transcripts():
    times, rows = Timetable(), []
    for agent in range(15):
        session = f"agent-{agent}"
        transcript = f"{text(1200, 'how to act')}\nTask: {text(150, 'task', agent)}\n"
        for step in range(15):
            asked = said("user", f"{transcript}What is your next action?")
            rows.append((times.next(session), session, {"messages": [asked]}))
            transcript += f"Action: {text(80, 'action', agent, step)}\n"
            transcript += f"Observation: {text(350, 'observation', agent, step)}\n"
    return _in_order(rows)


def _chat(session, system, times, asked=60, answered=200):
    history = [said("system", system)] * bool(system)
    for turn, at in enumerate(times):
        history.append(said("user", text(asked, "user", session, turn)))
        yield at, session, {"messages": list(history)}
        history.append(said("assistant", text(answered, "assistant", session, turn)))


def _turns(rng, start, count, pause):
    """Pauses are log-normal, as people's are. `pause` is their median, in seconds."""
    pauses = (pause * rng.lognormvariate(0, 1) for _ in range(count - 1))
    return accumulate(pauses, initial=start)


def _in_order(rows):
    return sorted(rows, key=lambda row: row[0])


def first_line():
    rng, rules, rows = random.Random(5), text(2500, "shop rules"), []
    for n in range(300):
        system = f"You are talking to customer {n}.\n{rules}"
        rows += _chat(f"customer-{n}", system, _turns(rng, n * 20, rng.randint(1, 3), 20))
    return _in_order(rows)


def tenants():
    rng, rows = random.Random(6), []
    for tenant in range(60):
        system = text(3000, "tenant", tenant)
        for chat in range(rng.randint(1, 6)):
            times = _turns(rng, rng.uniform(0, 6 * 3600), rng.randint(1, 5), 40)
            rows += _chat(f"tenant-{tenant}-{chat}", system, times)
    return _in_order(rows)


def passages():
    """Each turn has passages of its own, which the next one's history leaves out."""
    rng, system, rows = random.Random(7), text(1500, "answering rules"), []
    for chat in range(80):
        times = _turns(rng, chat * 90, rng.randint(1, 6), 60)
        for at, session, request in _chat(f"chat-{chat}", system, times):
            *history, asked = request["messages"]
            found = (text(700, "passage", n) for n in rng.sample(range(200), 4))
            messages = [*history, said("user", *found, asked["content"])]
            rows.append((at, session, {"messages": messages}))
    return _in_order(rows)


def side_calls():
    """After each reply, a call on the same history asks for a title."""
    rng, system, rows = random.Random(8), text(3000, "assistant rules"), []
    for chat in range(20):
        times = _turns(rng, chat * 3600, 11, 300)
        turns = list(_chat(f"chat-{chat}", system, times, asked=600))
        for (at, session, request), (_, _, following) in pairwise(turns):
            title = [*following["messages"][:-1], said("user", text(400, "give a title"))]
            rows += [(at, session, request), (at + 3, session, {"messages": title})]
    return _in_order(rows)


def batch_thrice():
    for run, item in product(range(3), range(100)):
        asked = said("user", text(3000, "item", item))
        yield run * 600 + item, f"item-{item}", {"messages": [said("system", "Sum up."), asked]}


def cold_burst():
    """New chats come faster than anyone replies, so at first they look like one-shot calls."""
    rng, rows = random.Random(9), []
    for chat in range(150):
        times = accumulate((rng.uniform(120, 240) for _ in range(2)), initial=chat)
        for at, session, request in _chat(f"chat-{chat}", "", times):
            first = said("user", text(4000, "upload", chat))
            rows.append((at, session, {"messages": [first, *request["messages"][1:]]}))
    return _in_order(rows)


def uploads(job, count, turns, gap):
    """Every job's system text opens with the same sentence."""
    opening = "You are a careful and very friendly assistant for a shop that sells garden tools. "
    system, rows = text(300, job, opening=opening), []
    for n in range(count):
        times = (n * gap + 20 * turn for turn in range(turns))
        for at, session, request in _chat(f"{job}-{n}", system, times, answered=50):
            first, _, *later = request["messages"]
            upload = said("user", text(3000, job, n))
            rows.append((at, session, {"messages": [first, upload, *later]}))
    return _in_order(rows)


def quiet_application():
    for n in range(60):
        asked = said("user", text(3000, "contract", n))
        yield 1200 + n * 60, f"contract-{n}", {"messages": [said("system", "Review."), asked]}


def busy_application():
    for n in range(4800):
        parts = [text(1100, "page", n), *(text(10, "remark", n, k) for k in range(12))]
        yield n, f"page-{n}", {"messages": [said("system", "Classify."), said("user", *parts)]}


def stubbed_results():
    """An agent keeps its three latest tool results, and replaces each older one with a stub."""
    times, rows = Timetable(), []
    system = said("system", text(3000, "agent rules"))
    for agent in range(10):
        session = f"agent-{agent}"
        for steps in range(20):
            messages = [system, said("user", text(200, "task", agent))]
            for step in range(steps):
                called = {"name": "read", "arguments": f'{{"page": {step}}}'}
                call = {"id": f"call_{agent}_{step}", "type": "function", "function": called}
                result = text(1000, "result", agent, step) if step >= steps - 3 else "[Removed]"
                messages += [
                    said("assistant", text(100, "thought", agent, step)) | {"tool_calls": [call]},
                    said("tool", result) | {"tool_call_id": call["id"]},
                ]
            rows.append((times.next(session), session, {"messages": messages}))
    return _in_order(rows)


def sliding_chats():
    """Chats of about 25 turns that keep their last 12 messages."""
    rng, system, rows = random.Random(10), text(2500, "assistant rules"), []
    for chat in range(8):
        times = _turns(rng, chat * 120, rng.randint(20, 30), 20)
        for at, session, request in _chat(f"chat-{chat}", system, times, answered=700):
            opening, *history, asked = request["messages"]
            rows.append((at, session, {"messages": [opening, *history[-12:], asked]}))
    return _in_order(rows)


def _agents(steps, kept, system, observe):
    """`observe` gives a step's messages, in full and as they are once `kept` more have come."""
    times, rows = Timetable(), []
    for agent in range(4):
        rng, session = random.Random(agent), f"agent-{agent}"
        opening = [said("system", text(system, "agent rules")), said("user", text(200, session))]
        history = [observe(rng, f"{agent}_{step}") for step in range(steps)]
        for done in range(steps):
            old, recent = history[: max(done - kept, 0)], history[max(done - kept, 0) : done]
            messages = chain(opening, *(stub for _, stub in old), *(full for full, _ in recent))
            rows.append((times.next(session), session, {"messages": list(messages)}))
    return _in_order(rows)


def _tool_result(rng, step):
    called = {"name": "read", "arguments": f'{{"page": "{step}"}}'}
    call = {"id": f"call_{step}", "type": "function", "function": called}
    asked = said("assistant", text(60, "thought", step)) | {"tool_calls": [call]}
    results = text(rng.randint(100, 2500), "result", step), "[Removed]"
    return [[asked, said("tool", each) | {"tool_call_id": call["id"]}] for each in results]


def _page(rng, step):
    acted = said("assistant", text(120, "action", step))
    pages = text(rng.randint(800, 4000), "page", step), "Observation: (page omitted)"
    return [[acted, said("user", each)] for each in pages]


def trace(name):
    """Real times and sharing, with made-up text for each part. As real ones do, it ends a line."""
    made_up = cache(lambda part, tokens: text(max(tokens, 1), name, part)[:-1] + "\n")
    for row in sorted(workload(name), key=lambda row: row["at"]):
        system = "".join(made_up(*part) for part in row["system"])
        asked = said("user", *(made_up(*part) for part in row["messages"]))
        yield (
            row["at"],
            row["session"],
            {"messages": [said("system", system)] * bool(system) + [asked]},
        )


# Real programs: their logs, and frameworks' own requests with the model that each was sent to.
LOGGED = {
    "lightrag-index": partial(timeline, "lightrag-index"),
    "pi-restarts": partial(timeline, "pi-restarts"),
    "evolve": partial(timeline, "evolve"),
    "miniswe": partial(timeline, "miniswe"),
    "mooncake-toolagent": partial(trace, "mooncake-toolagent"),
}
CAPTURED = {
    "dspy": CLAUDE,
    "llamaindex": CLAUDE,
    "mini-swe-agent": CLAUDE,
    "strands": CLAUDE,
    "vercel-ai": GPT,
}
WORKLOADS = {
    **{name: partial(timeline, name) for name in ("tau-airline", "swe-bash", "repoagent", "aider")},
    **{name: partial(trace, name) for name in ("mooncake-chat", "ragpulse")},
    "one-shots-86s": partial(one_shots, 200, 86),
    "job-7min": partial(one_shots, 100, 420),
    "one-shots-20min": partial(one_shots, 200, 1200),
    "one-shots-daily": partial(one_shots, 60, DAY),
    "documents": documents,
    "per-customer": per_customer,
    "clock": clock_chats,
    "shuffled-tools": shuffled_tools,
    "string-documents": string_documents,
    "string-examples": string_examples,
    "string-transcripts": string_transcripts,
    "first-line": first_line,
    "tenants": tenants,
    "passages": passages,
    "side-calls": side_calls,
    "batch-thrice": batch_thrice,
    "cold-burst": cold_burst,
    "shared-opening": partial(uploads, "chat", 60, turns=2, gap=50),
    "quiet-application": quiet_application,
}
# Programs that trim their history a little on every turn.
TRIMMING = {
    "sliding-chats": sliding_chats,
    "last-five-results": partial(_agents, 40, 5, 5000, _tool_result),
    "last-three-pages": partial(_agents, 20, 3, 1500, _page),
}
# Only shadow's error is measured on these.
EDITED = {"stubbed-results": stubbed_results}
# What the same engine serves meanwhile, and whether on the same key. Its cost is not counted.
NEIGHBOURS = {
    "shared-opening": (partial(uploads, "summary", 600, turns=1, gap=5), True),
    "quiet-application": (busy_application, False),
}


def programs(model):
    """The real programs that can be sent to this model. Nothing translates from Responses."""
    sendable = (CLAUDE, GPT) if usual_dialect(model) == usual_dialect(GPT) else (CLAUDE,)
    return [*LOGGED, *(name for name in CAPTURED if CAPTURED[name] in sendable)]


def traffic(name, model):
    """A program's or a workload's requests to this model, and their number of sessions."""
    if name not in CAPTURED:
        return traffic_of((LOGGED | WORKLOADS | TRIMMING | EDITED)[name](), model)
    rows, original = sorted(captured(name), key=lambda row: row["at"]), CAPTURED[name]
    if usual_dialect(model) != usual_dialect(original):
        return traffic_of(((row["at"], name, as_chat(row["request"])) for row in rows), model)
    requests = []
    for row in rows:
        url, body = row["url"].replace(original, model), row["request"]
        body = body | {"model": model} if "model" in body else body
        requests.append(TextRequest(row["at"], url, encode(body)))
    return Traffic(requests, BYTES_PER_TOKEN), 1


def daily(job, days):
    """The same traffic, started again every 24 hours."""
    requests = (replace(each, at=each.at + day * DAY) for day in range(days) for each in job)
    return replace(job, requests=sorted(requests, key=lambda request: request.at))


def traffic_of(rows, model):
    dialect = usual_dialect(model)
    url, rows = home_url(dialect, model), list(rows)
    requests = [
        TextRequest(at, url, encode(_translated(request, dialect, model)))
        for at, _, request in rows
    ]
    return Traffic(requests, BYTES_PER_TOKEN), len({session for _, session, _ in rows})


def _translated(request, dialect, model):
    body = from_chat(request, dialect, model)[1]
    blocks = request["messages"][-1].get("content")
    if dialect == "openai-responses" and isinstance(blocks, list):  # `from_chat` joins them
        body["input"][-1]["content"] = [{"type": "input_text", "text": b["text"]} for b in blocks]
    return body


def timing(model, sessions=None, others=()):
    """claude-code-timing with made-up text, shrunk eightfold, at one session a day.

    Sessions take `model` and the `others` in turn.
    """
    models = model, *others
    rows = workload("claude-code-timing")[:sessions]
    calls = (
        Counted(
            day * DAY + call["at"],
            row["session"],
            models[day % len(models)],
            call["input_tokens"],
            call["shared_tokens"],
            call["output_tokens"],
        )
        for day, row in enumerate(rows)
        for call in row["requests"]
    )
    return traffic_from(calls, shrink=SHRINK, tools=SHARED_TOOLS), len(rows)
