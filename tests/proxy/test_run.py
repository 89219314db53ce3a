import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from decimal import Decimal
from multiprocessing.connection import wait

import psutil
import pytest

from keepwarm.ledger.totals import Selection, summarize
from keepwarm.runtime.folders import data_dir
from keepwarm.simulator import Simulator
from tests.support import preloaded
from tests.support.running import RUN, environment, run, totals

CALLS = """
import json, os, sys, urllib.request
for _ in range(2):
    body = {"model": sys.argv[1], "max_tokens": 9, "system": "A long rule. " * 2000,
            "messages": [{"role": "user", "content": "Hello"}]}
    headers = {"x-api-key": "dummy-key", "content-type": "application/json",
               "x-keepwarm-cache": "true"}
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
    urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).read()
    print("answered", flush=True)
"""
WRAPPED = """import sys, anthropic, keepwarm
client = keepwarm.wrap(anthropic.Anthropic(api_key="dummy"), tenant="acme é")
turn = {"role": "user", "content": "Hi"}
client.messages.create(model=sys.argv[1], max_tokens=9, messages=[turn])
"""
# Takes signals one at a time, so that a second copy of one is not merged with the first.
LISTENER = f"""
import os, signal
heard = {{signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print("ready", os.isatty(0), os.isatty(1), flush=True)
while (number := signal.sigwait(heard)) != signal.SIGTERM:
    print("heard", number.name, flush=True)
exec({CALLS!r})
raise SystemExit(7)
"""
MODEL = "claude-sonnet-4-6"


@pytest.fixture
def simulator():
    return Simulator()


@pytest.fixture
def env(simulator, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with simulator.serve() as url:
        yield environment(url)


def python(code, model=MODEL):
    return ["--", sys.executable, "-c", code, model]


def wrapped():
    return ["--", preloaded.python(), "-c", WRAPPED, MODEL]


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.screen, self.read_to = descriptor, "", 0

    def type(self, text):
        os.write(self.descriptor, text.encode())

    def expect(self, text):
        while (at := self.screen.find(text, self.read_to)) < 0:
            assert wait([self.descriptor], 30), self.screen
            self.screen += os.read(self.descriptor, 4096).decode()
        self.read_to = at + len(text)


@contextmanager
def on_terminal(command, env):
    ours, theirs = os.openpty()
    login = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", login, *command], env=env, stdin=theirs) as job:
        try:
            yield job, Terminal(ours)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            os.close(ours)
            os.close(theirs)


def test_totals_are_this_runs_and_match_the_bill(env, simulator, tmp_path):
    first = run("--log", "calls.log", "--label", "trial", *python(CALLS), env=env)
    assert first.stdout == "answered\n" * 2
    *opening, last = first.stderr.splitlines()
    assert len(opening) == 3
    assert f"ANTHROPIC_BASE_URL -> proxy -> {env['ANTHROPIC_BASE_URL']}" in opening[0]
    assert "2 simulated calls" in last
    assert "without keepwarm: a saving of $0.0" in last
    assert "Saved by caching: $0.0" in last
    assert (tmp_path / "calls.log").read_text().count(MODEL) == 2
    labelled = summarize([data_dir() / "ledger.db"], Selection(), by="label").groups
    assert [(label, each.calls) for label, each in labelled] == [("trial", 2)]

    env |= {"KEEPWARM_LEDGER": "off", "KEEPWARM_PROXY__TOKEN": "a-token-meant-for-serve"}
    spent = totals(run("--json", *python(CALLS), env=env))
    bills = list(simulator.bills)[2:]
    assert spent["calls"] == 2
    assert spent["cache_read"] == sum(bill.cache_read for bill in bills) > 0
    assert float(spent["input_cost"]) == pytest.approx(float(sum(b.input_usd for b in bills)))
    assert Decimal(spent["saved"]) > 0


def test_a_nested_run_records_each_call_once(env, simulator, tmp_path):
    finished = run("--", *RUN, *python(CALLS), env=env)
    assert finished.returncode == 0, finished.stderr
    ledger = tmp_path / "keepwarm-home" / "ledger.db"
    assert summarize([ledger], Selection(), by="day").totals.calls == len(simulator.bills) == 2


@pytest.mark.parametrize("outer", [[], ["--", *RUN]], ids=["alone", "nested"])
def test_a_gateways_key_does_not_follow_an_assumed_address(env, simulator, outer):
    env["KEEPWARM_PROVIDERS__ANTHROPIC__BASE_URL"] = env.pop("ANTHROPIC_BASE_URL")
    refused = run(*outer, *python(CALLS), env=env)
    assert (refused.returncode, len(simulator.bills)) == (1, 0)
    assert "Export ANTHROPIC_BASE_URL" in refused.stderr  # though the program hides the reply
    assert "dummy-key" not in refused.stderr
    accepted = run(*outer, *python(CALLS.replace("dummy-key", "sk-ant-api03-dummy")), env=env)
    assert (accepted.returncode, len(simulator.bills)) == (0, 2)


def test_the_base_url_is_not_blamed_for_calls_that_a_budget_refused(env, simulator):
    env["KEEPWARM_BUDGETS__DAY_TOKENS"] = "1"
    run(*python(CALLS), env=env)  # its first call uses up the budget
    refused = run(*python(CALLS), env=env)
    assert (refused.returncode, len(simulator.bills)) == (1, 1)
    assert "budgets.day_tokens" in refused.stderr.splitlines()[-1]
    assert "base URL" not in refused.stderr
    unheard = run(*wrapped(), env=env)
    assert "BudgetExceeded" in unheard.stderr
    assert "Did a budget refuse them" in unheard.stderr


def test_a_wrapped_client_leaves_its_calls_to_the_proxy(env, tmp_path):
    assert run(*wrapped(), env=env).returncode == 0
    ledger = tmp_path / "keepwarm-home" / "ledger.db"
    assert summarize([ledger], Selection(), by="day").totals.calls == 1
    assert summarize([ledger], Selection(tenant="acme é"), by="day").totals.calls == 1


def test_arguments_input_and_exit_code_pass_and_no_credential_is_shown(env):
    env["OPENAI_BASE_URL"] += "/s3cret"
    env["ANTHROPIC_BASE_URL"] = env["ANTHROPIC_BASE_URL"].replace("//", "//me:s3cret@")
    script = 'cat; echo "$@"; yes | head -1; exit 42'
    command = "sh", "-c", script, "sh", "--json", "--", "-h"
    finished = run(*command, env=env, python=sys.executable, input="typed\n")
    assert (finished.returncode, finished.stdout) == (42, "typed\n--json -- -h\ny\n")
    assert "ANTHROPIC_BASE_URL is left alone" in finished.stderr
    assert "a base URL of its own?" in finished.stderr
    for unwanted in "s3cret", "dummy-key", "Broken pipe":
        assert unwanted not in finished.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_death_by_signal_is_passed_on(env, number):
    finished = run("--", "sh", "-c", f"kill -{number:d} $$", env=env, python=sys.executable)
    assert finished.returncode == -number


def test_the_child_reaches_the_proxy_past_an_outbound_proxy(env):
    # Nothing is exempt but the upstream's own name, and the outbound proxy is no proxy at all.
    with Simulator().serve() as not_a_proxy:
        env["ANTHROPIC_BASE_URL"] = env["ANTHROPIC_BASE_URL"].replace("127.0.0.1", "localhost")
        env |= {"http_proxy": not_a_proxy, "no_proxy": "localhost"}
        assert totals(run("--json", *python(CALLS), env=env))["calls"] == 2


def test_each_signal_arrives_once_and_the_proxy_outlives_them(env):
    with on_terminal([*RUN, *python(LISTENER, "unheard-of")], env) as (job, terminal):
        terminal.expect("ready True True")
        # While `run` is stopped, the child takes its Ctrl-C, so a second one could not hide.
        job.send_signal(signal.SIGSTOP)
        os.waitpid(job.pid, os.WUNTRACED)
        terminal.type("\x03")
        terminal.expect("heard SIGINT")
        job.send_signal(signal.SIGCONT)
        for number in signal.SIGUSR1, signal.SIGHUP, signal.SIGINT:
            job.send_signal(number)
            terminal.expect(f"heard {number.name}")
        job.terminate()
        terminal.expect("2 simulated calls")
        assert job.wait(30) == 7
    assert terminal.screen.count("heard SIGINT") == 2
    during, _, after = terminal.screen.partition("ready")[2].rpartition("answered")
    assert "unheard-of" not in during
    assert "'unheard-of' is unknown" in after


def to_each_process(job, number):
    for process in [psutil.Process(job), *psutil.Process(job).children()]:
        process.send_signal(number)


def to_run_and_its_group(job, number):
    os.kill(job, number)
    os.killpg(job, number)


@pytest.mark.parametrize(
    ("send", "prelude"),
    [
        (os.killpg, ""),
        (to_each_process, ""),  # as systemd does
        (to_run_and_its_group, ""),  # as `timeout` does
        (os.killpg, "import os; os.setsid()"),
    ],
)
def test_a_signal_to_the_group_arrives_once_and_hides_none_to_run(env, send, prelude):
    with on_terminal([*RUN, *python(prelude + LISTENER)], env) as (job, terminal):
        terminal.expect("ready")
        for number in signal.SIGHUP, signal.SIGINT:
            # While `run` is stopped, the child takes its signal, so a second one could not hide.
            job.send_signal(signal.SIGSTOP)
            os.waitpid(job.pid, os.WUNTRACED)
            send(job.pid, number)
            if not prelude:
                terminal.expect(f"heard {number.name}")
            job.send_signal(signal.SIGCONT)
            job.send_signal(signal.SIGUSR1)  # `run` takes signals in the order of their numbers
            terminal.expect("heard SIGUSR1")
            job.send_signal(number)
            terminal.expect(f"heard {number.name}")
        job.terminate()
        terminal.expect("2 simulated calls")
        assert job.wait(30) == 7
    assert terminal.screen.count("heard SIGHUP") == terminal.screen.count("heard SIGINT") == 2


def test_a_child_that_suspends_itself_gives_the_shell_back(env):
    script = '"$@"; echo "shell again"; fg'
    child = ["--", "sh", "-c", "kill -STOP $$; exit 5"]
    with on_terminal(["bash", "-mc", script, "bash", *RUN, *child], env) as (job, terminal):
        terminal.expect("shell again")
        assert job.wait(30) == 5


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ([], 1, "Name a command to run, as in: keepwarm run -- claude"),
        (["no-such-agent"], 127, "no-such-agent: command not found"),
        (["./"], 126, "./: cannot be run: Permission denied"),
    ],
)
def test_a_command_that_cannot_start(env, command, code, message):
    finished = run("--", *command, env=env)
    said = [line for line in finished.stderr.splitlines() if "->" not in line]
    assert (finished.returncode, said) == (code, [f"keepwarm: {message}"])
