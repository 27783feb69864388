"""asyncpg, which shares no code with libpq, through the forward on the port that is the only argument."""

import asyncio
import sys

import asyncpg


def connect(database):
    return asyncpg.connect(host="127.0.0.1", port=int(sys.argv[1]), user="app", database=database)


async def main():
    shop = await connect("shop")
    doubled = await shop.prepare("select $1::int * 2", name="doubled")
    print([await doubled.fetchval(number) for number in (1, 2)])

    async with shop.transaction():
        print(sum([row[0] async for row in shop.cursor("select generate_series(1, $1)", 100, prefetch=7)]))

    nap = asyncio.create_task(shop.execute("select pg_sleep(600)"))
    other = await connect("shop")
    while not await other.fetchval("select count(*) from pg_stat_activity where wait_event = 'PgSleep'"):
        await asyncio.sleep(0.05)
    nap.cancel()
    await asyncio.wait([nap])
    print(await shop.fetchval("select 'awake'"))

    for database in ("missing", "full"):
        try:
            await connect(database)
        except asyncpg.PostgresError as error:
            print(error.sqlstate)
    await asyncio.gather(shop.close(), other.close())


asyncio.run(main())
