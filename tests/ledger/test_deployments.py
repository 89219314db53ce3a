"""One row for each reply that was received, under real hosts that recycle, kill and stop."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from urllib.request import urlopen

import pytest
from sqlalchemy import select

from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import locate
from keepwarm.ledger.schema import calls
from keepwarm.runtime.folders import data_dir
from keepwarm.simulator import Simulator
from tests.support import preloaded
from tests.support.servers import ROOT, bare_environment, free_port, serving

PROGRAM = "tests.ledger.deployed"
FATES = ["end", "end", "end", "kill", "end", "stop"]


def serve(command, port, fates, folder, variables):
    with serving([sys.executable, "-m", *command], port, folder, **variables) as server:
        for fate in fates:
            with suppress(*[OSError] * (fate == "kill")):
                urlopen(f"{server.url}/{fate}", timeout=60).close()
        server.wait(60)


def run(code, folder, variables):
    command = [sys.executable, "-c", f"from {PROGRAM} import *; {code}"]
    environment = bare_environment(folder, C_FORCE_ROOT="1", **variables)
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=120)


def uvicorn(folder, variables):
    for fates in ["end", "end"], ["kill"], ["stop"]:
        port = free_port()
        command = ["uvicorn", f"{PROGRAM}:asgi", "--host=127.0.0.1", f"--port={port}"]
        command += ["--lifespan=off", "--limit-max-requests=2"]
        serve(command, port, fates, folder, variables)
    return 4


def gunicorn(folder, variables):
    port = free_port()
    command = ["gunicorn", f"{PROGRAM}:wsgi", f"--bind=127.0.0.1:{port}", "--preload"]
    serve([*command, "--max-requests=2", "--no-control-socket"], port, FATES, folder, variables)
    return len(FATES)


def celery(folder, variables):
    run(f"in_celery({FATES})", folder, variables)
    return len(FATES)


def multiprocessing(folder, variables):
    run("in_multiprocessing()", folder, variables)
    return 7


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
@pytest.mark.parametrize("host", [uvicorn, gunicorn, celery, multiprocessing])
def test_each_received_reply_has_one_row(host, database, request, tmp_path):
    setting = request.getfixturevalue("postgres").url if database == "postgres" else "ledger.db"
    variables = {"KEEPWARM_HOME": str(data_dir()), "KEEPWARM_LEDGER": setting}
    with Simulator().serve() as upstream:
        made = host(tmp_path, variables | {"UPSTREAM": upstream, "FOLDER": str(tmp_path)})
    report = subprocess.check_output(
        [preloaded.python(), "-m", "keepwarm", "report", "--json"], env=os.environ | variables
    )
    received = (tmp_path / "received").read_text().split()
    stored = Ledger.at(locate(setting, data_dir())).fetch(select(calls.c.session))
    assert sorted(name for (name,) in stored) == sorted(received)
    assert json.loads(report)["calls"] == len(received) == made
