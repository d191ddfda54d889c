"""Has OpenAI's Agents SDK run a command and reach a port, and its E2B client run a cell."""

import asyncio
import time

import httpx
from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
from e2b_code_interpreter import AsyncSandbox


def fetch(url: str) -> str:
    deadline = time.monotonic() + 120
    while not (reply := httpx.get(url, timeout=60)).is_success and time.monotonic() < deadline:
        time.sleep(0.5)
    return reply.text


async def main() -> None:
    options = E2BSandboxClientOptions(
        "e2b_code_interpreter", template="base", exposed_ports=(8000,)
    )
    client = E2BSandboxClient()
    session = await client.create(options=options)
    async with session:
        script = (
            "echo from a port >page; python3 -m http.server 8000 >log 2>&1 & echo from a command"
        )
        print((await session.exec(script)).stdout.decode(), end="")
        sandbox = await AsyncSandbox.connect(session.state.sandbox_id)
        print((await sandbox.run_code("6 * 7")).text)
        endpoint = await session.resolve_exposed_port(8000)
        print(fetch(f"https://{endpoint.host}:{endpoint.port}/page"), end="")
    await client.delete(session)


asyncio.run(main())
