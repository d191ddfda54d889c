"""The guest's half of network.rs. Its arguments are the ports of the test's four servers."""

import os
import socket
import sys
import urllib.request


def read_rest(stream: socket.socket) -> bytes:
    return stream.makefile("rb").read()


one, two, echo, denied = map(int, sys.argv[1:])

for url in (f"https://one.test:{one}/", f"https://two.test:{two}/"):
    with urllib.request.urlopen(url) as response:
        print(response.read().decode())

with socket.create_connection(("db.test", echo)) as database:
    sent = os.urandom(1 << 20)
    greeting = database.recv(6, socket.MSG_WAITALL)
    database.sendall(sent)
    database.shutdown(socket.SHUT_WR)
    print("echoed" if (greeting, read_rest(database)) == (b"hello\n", sent) else "damaged")

try:
    print(read_rest(socket.create_connection(("other.test", denied))))
except ConnectionError:
    print("reset")

sys.stdin.read()
client, _ = socket.create_server(("127.0.0.1", 8000)).accept()
client.sendall(read_rest(client))
