"""Hints belong to the code inside the block, however that code is run."""

import asyncio
import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import Context, copy_context

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepwarm import hints
from keepwarm.engine.hinting import NO_HINTS, hints_for


def tenant():
    return hints_for({}, NO_HINTS).tenant


async def tenant_later():
    await asyncio.sleep(0)
    return tenant()


def forever():
    while True:
        yield tenant()


def with_block(name):
    with hints(tenant=name):
        yield from forever()


def with_exit_stack(name):
    with ExitStack() as stack:
        stack.enter_context(hints(tenant=name))
        yield from forever()


@contextmanager
def acting_for(name):
    with hints(tenant=name):
        yield


def with_own_manager(name):
    with acting_for(name):
        yield from forever()


def decorated(name):
    return hints(tenant=name)(forever)()


def decorated_around_a_block(name):
    return hints(tenant="overridden")(with_block)(name)


GENERATORS = [with_block, with_exit_stack, with_own_manager, decorated, decorated_around_a_block]


def inside_another_block(step, generator):
    with hints(tenant="consumer"):
        result = step(generator)
        assert tenant() == "consumer"
        return result


def in_a_thread(step, generator):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, step, generator).result()


WAYS = [lambda step, generator: step(generator), inside_another_block, in_a_thread]


@given(
    kinds=st.lists(st.sampled_from(GENERATORS), min_size=3, max_size=3),
    moves=st.lists(st.tuples(st.integers(0, 2), st.sampled_from(WAYS), st.booleans())),
)
def test_generators_overlap_in_any_order_and_thread(kinds, moves):
    generators = [kind(number) for number, kind in enumerate(kinds)]
    for number, way, closes in moves:
        if closes:
            way(lambda generator: generator.close(), generators[number])
            generators[number] = kinds[number](number)
        else:
            assert way(next, generators[number]) == str(number)
        assert tenant() is copy_context().run(tenant) is None
    generators.clear()
    assert tenant() is None


async def every_way():
    return {tenant(), await asyncio.to_thread(tenant), *await asyncio.gather(tenant_later())}


async def async_forever():
    while True:
        yield await every_way()


async def async_block(name):
    with hints(tenant=name):
        while True:
            yield await every_way()


@pytest.mark.parametrize(
    "kind",
    [
        async_block,
        lambda name: hints(tenant=name)(async_forever)(),
        lambda name: hints(tenant="overridden", label="x")(async_forever_as)(name),
    ],
)
async def test_an_async_generators_tasks_are_its_own_and_its_consumers_are_not(kind):
    a, b = kind("a"), kind("b")
    for generator, name in (a, "a"), (b, "b"), (a, "a"), (b, "b"):
        assert await anext(generator) == {name}
        assert await every_way() == {None}
    await a.aclose()
    await asyncio.ensure_future(b.aclose())
    assert await every_way() == {None}


async def async_forever_as(name):
    while True:
        yield await hints(tenant=name)(every_way)()


async def test_generators_stepped_at_once_never_get_each_others_tenant():
    a, b = async_block("a"), async_block("b")
    await anext(a), await anext(b)
    steps = asyncio.gather(anext(a), anext(b))
    await asyncio.sleep(0)
    assert tenant() is None
    of_a, of_b = await steps
    assert (of_a - {None}, of_b - {None}) == ({"a"}, {"b"})
    await a.aclose(), await b.aclose()


def test_a_block_inside_a_generators_block_wins_and_adds():
    def read():
        with hints(tenant="inner"):
            return hints_for({}, NO_HINTS)

    def generator():
        with hints(tenant="outer", session="s"):
            while True:
                yield read()

    steps = generator()
    for found in next(steps), Context().run(next, steps):
        assert (found.tenant, found.session) == ("inner", "s")


async def test_a_task_keeps_the_hints_of_a_block_that_has_ended():
    with hints(tenant="a"):
        task = asyncio.create_task(tenant_later())
    assert await task == "a"


@pytest.fixture
def fixture_with_hints():
    with hints(tenant="fixture"):
        yield


def test_a_fixture_lends_its_hints(fixture_with_hints):
    assert tenant() == "fixture"


async def test_a_context_manager_lends_its_hints():
    @asynccontextmanager
    async def serving(name):
        with acting_for(name):
            yield

    async with serving("a"):
        assert await every_way() == {"a"}
    assert await every_way() == {None}


def test_a_block_that_ends_elsewhere_is_over_where_it_began():
    manager = acting_for("a")
    manager.__enter__()
    Context().run(manager.__exit__, None, None, None)
    assert tenant() is None


def test_one_object_is_one_block_at_a_time():
    block = hints(tenant="a")
    with block, pytest.raises(RuntimeError, match="already open"), block:
        pass
    assert tenant() is None


async def test_decorated_functions_keep_their_kind():
    hinted = hints(tenant="a")
    assert hinted(tenant)() == await hinted(tenant_later)() == "a"
    assert await hinted(lambda: tenant_later())() == next(hinted(lambda: forever())()) == "a"
    assert inspect.iscoroutinefunction(hinted(tenant_later))
    assert inspect.isgeneratorfunction(hinted(forever))
    assert inspect.isasyncgenfunction(hinted(async_forever))
    assert tenant() is None


async def test_decorated_generators_are_sent_to_thrown_into_and_closed():
    seen = []

    @hints(tenant="a")
    def plain():
        try:
            yield (yield)
        except KeyError:
            return tenant()

    @hints(tenant="a")
    async def awaited():
        try:
            yield (yield)
        except KeyError:
            yield tenant()
        finally:
            seen.append(await tenant_later())

    steps = plain()
    assert (next(steps), steps.send(1)) == (None, 1)
    with pytest.raises(StopIteration, match="a"):
        steps.throw(KeyError())
    steps = awaited()
    assert (await anext(steps), await steps.asend(1)) == (None, 1)
    assert await steps.athrow(KeyError()) == "a"
    await steps.aclose()
    assert seen == ["a"]


def test_a_dropped_generator_is_freed_with_what_it_holds():
    def generator(held):
        with hints(tenant="a"):
            yield

    steps = generator(held := set())
    next(steps)
    freed = weakref.ref(held)
    del steps, held
    gc.collect()
    assert freed() is None
