import gc
import os
import re
import signal

import pytest
from hypothesis import settings

from tests.support.postgres import postgres, postgres_cluster  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

FOREIGN = ("ANTHROPIC_", "OPENAI_", "AZURE_", "AWS_", "GOOGLE_", "GEMINI_", "CLOUD", "KEEPWARM_")


def pytest_configure():
    # A run in the background ignores these, and so would the programs that tests start and signal.
    for name in "SIGINT", "SIGQUIT", "SIGHUP":
        if (number := getattr(signal, name, None)) and signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """llama.cpp has one cache, so in a parallel run its tests take turns on one worker."""
    for item in items:
        if hasattr(item.module, "need_llama"):
            item.add_marker(pytest.mark.xdist_group("llama"))


def pytest_collection_finish():
    gc.freeze()  # many tests collect garbage, and need not walk every SDK to do so


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the machine's credentials, proxies, settings or ledger."""
    for name in list(os.environ):
        if name.startswith(FOREIGN) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("KEEPWARM_HOME", str(tmp_path / "keepwarm-home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config-home"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skips_in_ci((yield))


def _forbid_skips_in_ci(report):
    allowed = os.environ.get("TEST_ALLOWED_SKIPS")
    if allowed and report.skipped and re.search(allowed, str(report.longrepr)):
        return report
    if report.skipped and os.environ.get("TEST_FORBID_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
