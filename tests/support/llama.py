"""A real llama.cpp server, which `.ci/services/llama.sh` installs and starts."""

import os

import pytest

MODEL = "smol"


def need_llama():
    """The server's address, or a skip that says what is missing."""
    url = os.environ.get("TEST_LLAMA_URL")
    if not url:
        pytest.skip("no llama.cpp server (set TEST_LLAMA_URL; see docs/development.md)")
    return url.rstrip("/")


def system_prompt(name):
    """About 130 tokens that begin with `name`, so that no other test has cached them."""
    rules = " ".join(f"Rule {n}: answer in a few plain and polite words." for n in range(1, 10))
    return f"{name}. {rules}"
