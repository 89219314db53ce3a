"""Notes the line of the program that starts each task, thread or job of a thread pool.

`clients/sites.py` uses that line for a call whose own stack has none of the program's code. Each
`cover_` function takes the module that starts such work.
"""

from contextlib import suppress
from functools import partial, wraps
from threading import current_thread
from types import ModuleType
from typing import Any

from keepwarm.clients import ambient, private
from keepwarm.clients.private import need
from keepwarm.clients.sites import NOWHERE, STARTED_AT, current_site


def cover_threads(module: ModuleType) -> None:
    _note_before(need(module, "Thread"), "start")


def cover_pools(module: ModuleType) -> None:
    """A pool's thread takes the site of each job in turn."""
    kind = need(module, private.POOL_JOB)
    run = need(kind, "run")

    @wraps(run)
    def run_from_site(job: Any, *args: Any, **kwargs: Any) -> Any:
        _take_site_of(job)
        return run(job, *args, **kwargs)

    _note_before(kind, "__init__")
    kind.run = run_from_site


def cover_anyio(module: ModuleType) -> None:
    """Its threads are a pool too."""
    run_sync = need(module, "run_sync")

    @wraps(run_sync)
    async def run_from_site(func: Any, *args: Any, **options: Any) -> Any:
        _note(job := partial(func))
        return await run_sync(_run_job, job, *args, **options)

    vars(module)["run_sync"] = run_from_site


def cover_tasks(module: ModuleType) -> None:
    """Takes asyncio or uvloop."""
    kind = getattr(module, "BaseEventLoop", None) or need(module, "Loop")
    create = need(kind, "create_task")

    @wraps(create)
    def create_task(*args: Any, **kwargs: Any) -> Any:
        task = create(*args, **kwargs)
        _note(task)
        return task

    kind.create_task = create_task


def _note_before(kind: type, name: str) -> None:
    method = need(kind, name)

    @wraps(method)
    def note_and_call(work: Any, /, *args: Any, **kwargs: Any) -> Any:
        _note(work)
        return method(work, *args, **kwargs)

    setattr(kind, name, note_and_call)


def _run_job(job: Any, *args: Any) -> Any:
    _take_site_of(job)
    return job(*args)


def _take_site_of(job: object) -> None:
    setattr(current_thread(), STARTED_AT, getattr(job, STARTED_AT, NOWHERE))


def _note(work: object) -> None:
    with suppress(Exception):  # the program's work must start, with or without a site
        if ambient.current is not None:
            setattr(work, STARTED_AT, current_site())
