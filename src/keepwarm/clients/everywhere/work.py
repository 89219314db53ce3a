"""Notes the line of the program that starts each task, thread or job of a thread pool.

`clients/sites.py` uses that line for a call whose own stack has none of the program's code. Each
`cover_` function takes the module that starts such work.
"""

from contextlib import suppress
from functools import partial
from threading import current_thread
from types import ModuleType
from typing import Any

from keepwarm.clients import ambient, private
from keepwarm.clients.everywhere.patching import around
from keepwarm.clients.private import need
from keepwarm.clients.sites import NOWHERE, STARTED_AT, current_site


def cover_threads(module: ModuleType) -> None:
    around(need(module, "Thread"), "start")(_note_and_call)


def cover_pools(module: ModuleType) -> None:
    """A pool's thread takes the site of each job in turn."""
    kind = need(module, private.POOL_JOB)

    @around(kind, "run")
    def run_from_site(run: Any, job: Any, *args: Any, **kwargs: Any) -> Any:
        _take_site_of(job)
        return run(job, *args, **kwargs)

    around(kind, "__init__")(_note_and_call)


def cover_anyio(module: ModuleType) -> None:
    """Its threads are a pool too."""

    @around(module, "run_sync")
    async def run_from_site(run_sync: Any, func: Any, *args: Any, **options: Any) -> Any:
        _note(job := partial(func))
        return await run_sync(_run_job, job, *args, **options)


def cover_tasks(module: ModuleType) -> None:
    """Takes asyncio or uvloop."""

    @around(getattr(module, "BaseEventLoop", None) or need(module, "Loop"), "create_task")
    def create_task(create: Any, *args: Any, **kwargs: Any) -> Any:
        task = create(*args, **kwargs)
        _note(task)
        return task


def _note_and_call(method: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
    _note(work)
    return method(work, *args, **kwargs)


def _run_job(job: Any, *args: Any) -> Any:
    _take_site_of(job)
    return job(*args)


def _take_site_of(job: object) -> None:
    setattr(current_thread(), STARTED_AT, getattr(job, STARTED_AT, NOWHERE))


def _note(work: object) -> None:
    with suppress(Exception):  # the program's work must start, with or without a site
        if ambient.current is not None:
            setattr(work, STARTED_AT, current_site())
