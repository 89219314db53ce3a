"""A program with a wrapped client, as each kind of host runs it. See test_deployments.py."""

import tests.support.quick_start  # noqa: F401  # isort: skip

import multiprocessing
import os
import signal
import time
from pathlib import Path
from uuid import uuid4

import openai

import keepwarm

FOLDER = Path(os.environ["FOLDER"])
MASTER = os.getpid()  # workers are forked after this import
client = keepwarm.wrap(openai.OpenAI(base_url=os.environ["UPSTREAM"] + "/v1", api_key="dummy"))
completions = client.chat.completions  # which imports its modules, once for all workers


def call(fate):
    """With "stop" the host drains during the call. With "kill" the worker dies right after it."""
    if fate == "stop":
        os.kill(MASTER, signal.SIGTERM)
    with keepwarm.hints(session=(name := uuid4().hex)):
        completions.create(model="gpt-4o", messages=[{"role": "user", "content": name}])
    with (FOLDER / "received").open("a") as received:
        received.write(name + "\n")
    if fate == "kill":
        os.kill(os.getpid(), signal.SIGKILL)


def wsgi(environ, start_response):
    call(environ["PATH_INFO"][1:])
    start_response("200 OK", [])
    return []


async def asgi(scope, receive, send):
    call(scope["path"][1:])
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})


def in_celery(fates):
    from celery import Celery

    folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], str(FOLDER))
    app = Celery(broker="filesystem://", broker_transport_options=folders)
    app.conf.broker_transport_options["polling_interval"] = 0.05
    task = app.task(name="call")(call)
    for fate in fates:
        task.delay(fate)
        time.sleep(0.002)  # this broker orders messages by the millisecond
    options = ["--concurrency=1", "--max-tasks-per-child=2", "--prefetch-multiplier=9"]
    app.worker_main(["worker", *options, "--without-gossip", "--without-mingle", "-n", "w@test"])


def in_multiprocessing():
    fork = multiprocessing.get_context("fork")
    for fate in "end", "kill":
        worker = fork.Process(target=call, args=[fate])
        worker.start()
        worker.join()
    with fork.Pool(2, maxtasksperchild=2) as pool:  # leaving it terminates the workers
        pool.map(call, ["end"] * 5, chunksize=1)
