"""Sessions under asyncio, against a real stack. The blocking ones run the same logic, and test the rest."""

import asyncio

import pytest

import tokenloom

PROMPT = list(range(10, 50))


@pytest.fixture
def run(tiny_stack):
    async def with_session(test):
        async with (
            tokenloom.AsyncClient(tiny_stack.address, timeout=120) as client,
            client.session() as session,
        ):
            await test(client, session)

    return lambda test: asyncio.run(with_session(test))


async def generated(client, prompt, count, **sampling):
    answer = await client.generate(prompt, max_tokens=count, ignore_eos=True, **sampling)
    return list(answer.choices[0].token_ids)


def test_forks_in_tasks_give_generates_tokens_beyond_the_limit_in_flight(run):
    async def test(client, session):
        async def branch(context, seed):
            async with context:
                first = await context.step(seed=seed)
                return [first.token_id] + [each.token_id async for each in context.generate(11, seed=seed)]

        session._stream.max_in_flight = 3
        async with session.context(PROMPT) as prefix:
            found = await asyncio.gather(*[branch(await prefix.fork(), seed) for seed in range(4)])
        assert found == [await generated(client, PROMPT, 12, seed=seed) for seed in range(4)]

    run(test)


def test_a_context_goes_on_after_a_failure_and_a_cancelled_step(run):
    async def test(client, session):
        context = await asyncio.create_task(session.context(PROMPT))
        with pytest.raises(tokenloom.InvalidArgumentError):
            await context.step(top_p=7)
        step = asyncio.create_task(context.step(temperature=0))
        await asyncio.sleep(0)
        assert step.cancel()
        await asyncio.wait([step])
        assert context.tokens == PROMPT
        assert [(await context.step(temperature=0)).token_id] == await generated(
            client, PROMPT, 1, temperature=0
        )
        reply = await session.send(drop_snapshot={"name": "none"})
        with pytest.raises(tokenloom.NotFoundError):
            await reply

    run(test)


def test_imports_at_once_and_a_cancelled_one_get_handles_of_their_own(run):
    async def test(client, session):
        async with session.context(PROMPT) as source:
            await source.export("async")
        imports = [asyncio.create_task(session.context([7], snapshot="async")) for _ in range(3)]
        await asyncio.sleep(0)
        imports[0].cancel()
        for context in await asyncio.gather(*imports[1:]):
            async with context:
                assert [(await context.step(seed=1)).token_id] == await generated(
                    client, [*PROMPT, 7], 1, seed=1
                )
        await session.drop_snapshot("async")
        assert imports[0].cancelled()
        assert not (await client.stats())[0].sessions.get(session.info.id)

    run(test)


def test_an_ending_reaches_whoever_waits(run):
    async def test(client, session):
        with pytest.raises(tokenloom.NotFoundError):
            await client.session(model="other")
        await client.close_session(session.info.id)
        await asyncio.wait([session._stream._reader])
        with pytest.raises(tokenloom.AbortedError, match="CLOSED"):
            await (await session.context(PROMPT)).step()
        second = await client.session()
        await client.aclose()
        with pytest.raises(tokenloom.TokenloomError, match="CANCELLED"):
            await (await second.context(PROMPT)).step()

    run(test)
