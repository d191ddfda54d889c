"""Runs in a guest. Answers a request with its own head, and a WebSocket with its short messages."""

import base64
import hashlib
import re
import socket
import threading

ACCEPT_SALT = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
ORIGIN_STATE = (
    b"Set-Cookie: a=1; Path=/; domain = box.test\r\n"
    b"WWW-Authenticate: Basic realm=a\r\n"
    b'NEL: {"report_to": "a", "max_age": 9}\r\n'
)


def answer(client: socket.socket) -> None:
    reader = client.makefile("rb")
    head = b"".join(iter(reader.readline, b"\r\n"))
    key = re.search(rb"sec-websocket-key: (\S+)", head, re.IGNORECASE)
    if not key:
        client.sendall(b"HTTP/1.1 200 OK\r\n" + ORIGIN_STATE)
        client.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(head), head))
        return
    accept = base64.b64encode(hashlib.sha1(key[1] + ACCEPT_SALT).digest())
    client.sendall(
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept
    )
    while start := reader.read(6):
        length, mask = start[1] & 127, start[2:]
        text = bytes(byte ^ mask[index % 4] for index, byte in enumerate(reader.read(length)))
        client.sendall(bytes([start[0], length]) + text)


def serve(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as client:
            answer(client)


threading.Thread(target=serve, args=[socket.create_server(("127.0.0.1", 8000))]).start()
