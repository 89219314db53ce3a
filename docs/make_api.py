"""Writes api.md from the docstrings: `python docs/make_api.py`. A test fails if it is stale."""

import ast
import inspect
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

OPENING = """\
# Python API

<!-- Written by docs/make_api.py. To change it, edit a docstring and run that script. -->

```python
import anthropic
import keepwarm

client = keepwarm.wrap(anthropic.Anthropic())
with keepwarm.hints(session="ticket-7"):
    client.messages.create(
        model="claude-sonnet-4-6",
        max_tokens=100,
        messages=[{"role": "user", "content": "Hello"}],
    )
print(keepwarm.session_totals("ticket-7").cost)
```

This page is made from the docstrings of keepwarm's public names. [How prompt caching
works](caching.md) explains the terms that they use."""

# Each section's title and first words, then its names under `keepwarm`, with the members to show.
SECTIONS = {
    ("Connecting a program", "[SDKs](sdks.md) and [Settings](settings.md) show these in use."): {
        "wrap": "",
        "instrument": "",
        "uninstrument": "",
        "hints": "",
        "Settings": "",
        "warm": "",
        "flush": "",
    },
    ("Reading what calls cost", "[Records](records.md) lists every field and flag."): {
        "session_totals": "",
        "subscribe": "",
        "TokenUsage": "",
        "LedgerReconciled": "error",
        "Record": "cost uncached_cost baseline_cost projected_cost",
        "Usage": "cache_write total_input hit_rate",
    },
    ("Building an agent", "[Build an agent](agent.md) has a whole loop."): {
        "Prompt": "add remove text",
        "Conversation": """
            say request add needs_reply tool_calls add_result retract remember activate_skill
            drop_skill add_tool offered_tools total_input needs_compaction compaction_request
            compact dumps save loads load""",
    },
    ("Using your own HTTP code", "[The engine](engine.md) shows the order of these steps."): {
        "Engine": """
            prepare prepare_warming subscribe next_ping_at due_pings watch_pings take_lessons learn
            snapshot restore after_fork""",
        "Call": "start fallback feed filters_reply drain ended finish hold again is_late withdraw",
    },
    ("Testing", "See [checking in CI](check.md) and [the simulator](simulator.md)."): {
        "testing.assert_cacheable": "",
        "testing.Recorder": "save",
        "simulator.Simulator": "serve transport respond total",
    },
    ("Errors", "A provider's own errors reach you as they would without keepwarm."): {
        "KeepwarmError": "",
        "ConfigError": "",
        "BudgetExceeded": "",
    },
}
MADE_BY_KEEPWARM = {"Call"}  # so its constructor is not shown


def signature(name: str, function: ast.FunctionDef) -> str:
    """As the source spells it, without `self` or `cls`."""
    arguments = function.args
    arguments.args = [each for each in arguments.args if each.arg not in ("self", "cls")]
    returns = ast.unparse(function.returns).strip("'") if function.returns else "None"
    result = "" if returns == "None" else f" -> {returns}"
    if any(ast.unparse(each) in ("property", "lazy") for each in function.decorator_list):
        return f"{name}: {returns}"
    listed = ast.unparse(arguments).replace("=", " = ").replace("'", '"')
    if len(line := f"{name}({listed}){result}") <= 88:
        return line
    lines, depth = ["    "], 0
    for piece in listed.split(", "):
        depth += piece.count("[") - piece.count("]")
        lines.append(piece + (", " if depth else ",\n    "))
    return f"{name}(\n{''.join(lines).rstrip()}\n){result}"


def describe(name: str, members: str) -> Iterator[str]:
    [node] = ast.parse(inspect.getsource(resolve_name(f"keepwarm.{name}"))).body
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    called = node if isinstance(node, ast.FunctionDef) else methods.get("__init__")
    yield f"### `{name}`"
    if called and name not in MADE_BY_KEEPWARM:
        yield f"```py\n{signature(f'keepwarm.{name}', called)}\n```"
    yield ast.get_docstring(node)
    for member in members.split():
        yield f"#### `{node.name}.{member}`"
        yield f"```py\n{signature(member, methods[member])}\n```"
        yield ast.get_docstring(methods[member])


def page() -> str:
    parts = [OPENING]
    for (title, words), names in SECTIONS.items():
        parts += [f"## {title}", words]
        for name, members in names.items():
            parts += describe(name, members)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
