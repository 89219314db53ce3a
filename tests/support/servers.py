"""Servers in processes of their own, which see none of the machine's keys or settings."""

import json
import os
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def bare_environment(home, **variables):
    """For a program that must see nothing of the machine, and look up no cloud credentials."""
    kept = {name: os.environ[name] for name in ("PATH", "SSL_CERT_FILE") if name in os.environ}
    offline = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    return kept | offline | {"HOME": str(home)} | variables


@contextmanager
def serving(command, port, folder, **variables):
    """The process, once it listens. What it prints is kept in `folder`."""
    environment = bare_environment(folder, **variables)
    log = folder / f"{port}.log"
    with log.open("wb") as out:
        process = subprocess.Popen(
            list(map(str, command)), cwd=ROOT, env=environment, stdout=out, stderr=out
        )
    process.url, process.log = f"http://127.0.0.1:{port}", log
    try:
        deadline = time.monotonic() + 180
        while not _listens(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.05)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def keepwarm_serving(upstream, folder, **variables):
    """`keepwarm serve` with the settings in `variables`, and two providers at `upstream`."""
    port, config = free_port(), folder / "keepwarm.toml"
    entry = f"base_url = {json.dumps(upstream)}\n"
    config.write_text(f"[providers.anthropic]\n{entry}[providers.openai]\n{entry}")
    command = [sys.executable, "-m", "keepwarm", "serve", "--port", port]
    variables |= {"KEEPWARM_CONFIG": str(config), "KEEPWARM_HOME": str(folder / "home")}
    return serving(command, port, folder, **variables)


def ledger_rows(folder, columns="id"):
    """What `keepwarm_serving` has recorded in that folder."""
    with closing(sqlite3.connect(folder / "home" / "ledger.db")) as ledger:
        assert ledger.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        if not ledger.execute("SELECT name FROM sqlite_master").fetchall():
            return []
        return ledger.execute(f"SELECT {columns} FROM keepwarm_calls").fetchall()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
