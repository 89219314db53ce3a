"""What `wrap` and `instrument` add to an SDK call and a program's start, as ratios in one run.

    python benchmarks/wrapped_sdk.py [--turns 40] [--message-bytes 2000] [--starts 7]

Calls: a bare, a wrapped and an instrumented client take turns at sending a growing 1 MB
conversation to an upstream in another process, which answers at once. The ledger is on.

Start: fresh processes, with bytecode cached, import anthropic and make a client, then import
keepwarm, wrap or instrument the client, and prepare a first call.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from time import perf_counter

CONVERSATION_BYTES = 1_000_000
CALL_TARGET, START_TARGET = 1.2, 0.2
WARM_UP_TURNS = 3
CLAUDE, BEDROCK_CLAUDE = "claude-sonnet-4-6", "us.anthropic.claude-sonnet-4-6"
PROVIDER_VARIABLES = ("ANTHROPIC_", "OPENAI_", "AWS_", "GOOGLE_", "GEMINI_", "KEEPWARM_")

START = """
import json, sys
from time import perf_counter
body = json.dumps({
    "model": "claude-sonnet-4-6", "max_tokens": 9, "system": "Follow the rules. " * 1000,
    "messages": [{"role": "user", "content": "Hello"}],
}).encode()
began = perf_counter()
import anthropic
theirs = perf_counter() - began
client = anthropic.Anthropic(base_url=sys.argv[1], api_key="dummy")
began = perf_counter()
import keepwarm
if sys.argv[2] == "wrap":
    client = keepwarm.wrap(client)
else:
    keepwarm.instrument()
request = client._client.build_request("POST", sys.argv[1] + "/v1/messages", content=body)
ours = perf_counter() - began
assert b"cache_control" in request.content
print(json.dumps([theirs, ours]))
"""


def serve(pipe):
    """Asks the simulator once for a reply from a warm cache, and gives it again and again."""
    from keepwarm.simulator import Simulator

    replies = {}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            kind = self.path, b'"cache' in body[-10_000:]  # whether it has a marker
            if kind not in replies:
                simulator = Simulator()
                for _ in "cold", "warm":
                    replies[kind] = simulator.respond(self.path, dict(self.headers), body)
            reply = replies[kind]
            self.send_response(reply.status)
            for name, value in {**reply.headers, "content-length": len(reply.body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    pipe.send(f"http://127.0.0.1:{server.server_port}")
    server.serve_forever()


def sdks(url):
    """For each SDK: its profile, how to make a client, shape a message, and send a history."""
    import anthropic
    import boto3
    import openai
    from google import genai

    def plain(role, text):
        return {"role": role, "content": text}

    def claude(model):
        return lambda client, history: client.messages.create(
            model=model, max_tokens=50, messages=history
        )

    yield (
        "anthropic",
        "anthropic",
        lambda key: anthropic.Anthropic(base_url=url, api_key=key),
        plain,
        claude(CLAUDE),
    )
    yield (
        "anthropic on Bedrock",
        "bedrock",
        lambda key: anthropic.AnthropicBedrock(
            base_url=url, aws_access_key=key, aws_secret_key="dummy", aws_region="us-east-1"
        ),
        plain,
        claude(BEDROCK_CLAUDE),
    )
    yield (
        "openai chat",
        "openai",
        lambda key: openai.OpenAI(base_url=f"{url}/v1", api_key=key),
        plain,
        lambda client, history: client.chat.completions.create(model="gpt-5", messages=history),
    )
    yield (
        "openai responses",
        "openai",
        lambda key: openai.OpenAI(base_url=f"{url}/v1", api_key=key),
        plain,
        lambda client, history: client.responses.create(model="gpt-5", input=history),
    )
    yield (
        "google-genai",
        "gemini",
        lambda key: genai.Client(api_key=key, http_options={"base_url": url}),
        lambda role, text: {"role": role.replace("assistant", "model"), "parts": [{"text": text}]},
        lambda client, history: client.models.generate_content(
            model="gemini-2.5-flash", contents=history
        ),
    )
    yield (
        "boto3 converse",
        "bedrock",
        lambda key: boto3.client(
            "bedrock-runtime",
            "us-east-1",
            endpoint_url=url,
            aws_access_key_id=key,
            aws_secret_access_key="dummy",
        ),
        lambda role, text: {"role": role, "content": [{"text": text}]},
        lambda client, history: client.converse(modelId=BEDROCK_CLAUDE, messages=history),
    )


def time_calls(url, turns, message_bytes):
    import keepwarm

    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(2000)]
    words += ['"quoted"', "line\n"] * 40
    metered = []
    keepwarm.subscribe(lambda event: event.type == "token_usage" and metered.append(event.usage))

    def text():
        return " ".join(rng.choices(words, k=message_bytes // 4))[:message_bytes] + "."

    print(f"{'SDK':<22}{'bare ms':>9}{'wrapped ms':>12}{'ratio':>7}", end="")
    print(f"{'instrumented ms':>17}{'ratio':>7}  (target {CALL_TARGET})")
    for name, profile, make, message, send in sdks(url):
        settings = keepwarm.Settings(providers={"instant": {"base_url": url, "profile": profile}})
        bare, wrapped, instrumented = [], [], []
        # Each has its own key and text, so that neither finds the other's work done.
        hooked = keepwarm.wrap(make("wrapped"), settings=settings)
        clients = [(make("bare"), bare), (hooked, wrapped), (make("instrumented"), instrumented)]
        histories = {id(times): [message("user", text())] for _, times in clients}
        opening = CONVERSATION_BYTES // message_bytes // 2
        metered.clear()
        for turn in range(-opening - WARM_UP_TURNS, turns):
            for history in histories.values():
                history += [message("assistant", text()), message("user", text())]
            if turn < -WARM_UP_TURNS:
                continue
            if turn == 0:
                keepwarm.flush()  # the ledger loads its libraries once, in the background
            rng.shuffle(clients)
            for client, times in clients:
                keepwarm.instrument(settings=settings)  # before each, so that all start alike
                if times is not instrumented:
                    keepwarm.uninstrument()
                began = perf_counter()
                send(client, histories[id(times)])
                if turn >= 0:
                    times.append(perf_counter() - began)
                keepwarm.uninstrument()
        assert len(metered) == 2 * (turns + WARM_UP_TURNS)
        assert all(metered)
        line = f"{name:<22}{median(bare) * 1e3:>9.1f}"
        for times, width in (wrapped, 12), (instrumented, 17):
            ratio = median(ours / theirs for ours, theirs in zip(times, bare, strict=True))
            line += f"{median(times) * 1e3:>{width}.1f}{ratio:>7.2f}"
        print(line)
    keepwarm.flush()


def time_start(url, starts, folder, way="wrap"):
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": os.path.join(folder, "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", START, url, way]
    runs = [
        json.loads(subprocess.check_output(command, env=environment)) for _ in range(starts + 1)
    ][1:]  # the first writes the bytecode
    theirs, ours = (median(times) * 1e3 for times in zip(*runs, strict=True))
    ratio = median(ours / theirs for theirs, ours in runs)
    print(
        f"\nimport anthropic {theirs:.0f} ms; import keepwarm, {way} and prepare {ours:.0f} ms; "
        f"ratio {ratio:.2f}  (target {START_TARGET})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--message-bytes", type=int, default=2000)
    parser.add_argument("--starts", type=int, default=7, help="0 skips the start-up measure")
    options = parser.parse_args()
    for name in list(os.environ):
        if name.startswith(PROVIDER_VARIABLES) or name.lower().endswith("_proxy"):
            del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            KEEPWARM_HOME=folder,
            XDG_CONFIG_HOME=folder,
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        )
        ours, theirs = multiprocessing.Pipe()
        upstream = multiprocessing.Process(target=serve, args=(theirs,), daemon=True)
        upstream.start()
        url = ours.recv()
        time_calls(url, options.turns, options.message_bytes)
        for way in ("wrap", "instrument") if options.starts else ():
            time_start(url, options.starts, folder, way)
        upstream.terminate()


if __name__ == "__main__":
    main()
