import asyncio


async def square(number: int) -> int:
    await asyncio.sleep(0)
    return number * number


async def main() -> None:
    print(await asyncio.gather(*(square(number) for number in range(5))))


asyncio.run(main())
