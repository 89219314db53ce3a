"""`keepwarm run` as a real process."""

import json
import os
import subprocess
import sys

from tests.support import preloaded

RUN = [sys.executable, "-m", "keepwarm", "run"]


def environment(upstream, **more):
    """Every address on loopback, and dummy keys."""
    return {
        **os.environ,
        "ANTHROPIC_BASE_URL": upstream,
        "OPENAI_BASE_URL": f"{upstream}/v1",
        "GOOGLE_GEMINI_BASE_URL": upstream,
        "ANTHROPIC_API_KEY": "dummy-key",
        "OPENAI_API_KEY": "dummy-key",
        **more,
    }


def run(*arguments, env, python=None, **options):
    command = [python or preloaded.python(), *RUN[1:], *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=90, **options)


def totals(finished):
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stderr.splitlines()[-1])
