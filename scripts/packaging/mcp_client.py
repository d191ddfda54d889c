"""Starts the MCP server in its arguments, and prints what that makes of `6 * 7`."""

import json
import subprocess
import sys

HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}
MESSAGES: list[dict[str, object]] = [
    {"id": 1, "method": "initialize", "params": HELLO},
    {"method": "notifications/initialized"},
    {
        "id": 2,
        "method": "tools/call",
        "params": {"name": "run_code", "arguments": {"code": "6 * 7"}},
    },
]

with subprocess.Popen(
    sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
) as server:
    assert server.stdin and server.stdout
    for message in MESSAGES:
        print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
        if "id" in message:
            reply = json.loads(server.stdout.readline())
    print(reply["result"]["content"][0]["text"])
