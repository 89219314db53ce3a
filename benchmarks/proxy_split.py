"""What `keepwarm serve` adds to a prompt of one 100 KB string, with `split` and without.

Run with `python -m benchmarks.proxy_split`. The method is that of `benchmarks.proxy`. It fails if
`split` more than doubles the added latency.
"""

import sys
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import aiohttp
import msgspec
import uvloop

from benchmarks.proxy import KB, Gateway, Paths, latency, show
from keepwarm.tools.replay.filler import prose
from tests.support.servers import free_port, keepwarm_serving, serving

SIZE, ROUNDS, MOST_RATIO = 100 * KB, 300, 2
TO_CHINESE = {ord("."): "\u3002", ord("\n"): None, ord(" "): None}
TO_CHINESE |= {code: 0x4E00 + code for code in range(ord("A"), ord("z") + 1)}


def questions(each, translation=None):
    for n in count():
        report = prose(SIZE, ("report", each, n // each))
        if translation:
            report = report.translate(translation)[: SIZE // 3]
        yield f"{report}\nQuestion: {prose(120, n)}"


def transcripts():
    for n in count():
        transcript = prose(SIZE - 20 * KB, ("task", n))
        for step in range(25):
            transcript += f"\nAction: {prose(1600, (n, step))}"
            yield f"{transcript}\nWhat next?"


CASES = {
    "Ten questions a document": lambda: questions(10),
    "The same, in Chinese": lambda: questions(10, TO_CHINESE),
    "A growing transcript": transcripts,
    "Each document new": lambda: questions(1),
}


def bodies(prompts):
    for prompt in prompts:
        request = {"model": "claude-sonnet-4-6", "max_tokens": 100}
        request["messages"] = [{"role": "user", "content": prompt}]
        yield msgspec.json.encode(request), True


async def measure(urls):
    ratios = []
    async with aiohttp.ClientSession() as session:
        paths = Paths(session, {name: Gateway(url) for name, url in urls.items()})
        await latency(paths, bodies(questions(5)), 20)  # whatever is loaded on first use
        show(f"Added p50 in ms, {ROUNDS} calls", ["defaults", "split", "ratio"])
        for name, prompts in CASES.items():
            found = await latency(paths, bodies(prompts()), ROUNDS)
            usual, split = (found[path][0] - found["direct"][0] for path in ("defaults", "split"))
            ratios.append(split / usual)
            show(name, [f"{value:.2f}" for value in (usual, split, ratios[-1])])
    return max(ratios)


def main():
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder, port = Path(temporary), free_port()
        command = [sys.executable, "-m", "benchmarks.proxy_servers", port]
        urls = {"direct": stack.enter_context(serving(command, port, folder)).url}
        for name, value in ("defaults", "false"), ("split", "split"):
            (folder / name).mkdir()
            proxy = keepwarm_serving(urls["direct"], folder / name, KEEPWARM_STABILIZE=value)
            urls[name] = stack.enter_context(proxy).url + "/anthropic"
        worst = uvloop.run(measure(urls))
    sys.exit(worst > MOST_RATIO)


if __name__ == "__main__":
    main()
