"""PID 1 of a bare VM. On vsock port 5, the first byte picks a service."""

import hashlib
import os
import socket
import threading
import time

stored_text = b""


def signal_host(port):
    socket.socket(socket.AF_VSOCK).connect_ex((socket.VMADDR_CID_HOST, port))


def digest(connection, pause=0.0):
    time.sleep(pause)
    state = hashlib.sha256()
    while chunk := connection.recv(65536):
        state.update(chunk)
    connection.sendall(state.hexdigest().encode())


def echo(connection):
    while chunk := connection.recv(65536):
        connection.sendall(chunk)


def swap(connection):
    """Exchanges the text that was sent with what memory and the writable disk held."""
    global stored_text
    new = connection.makefile("rb").read()
    with open("/dev/vdc", "r+b", buffering=0) as disk:
        connection.sendall(stored_text + b" " + disk.read(512).rstrip(b"\0"))
        disk.seek(0)
        disk.write(new.ljust(512, b"\0"))
        os.fsync(disk.fileno())
    stored_text = new


def clock(connection):
    time.sleep(0.02)
    connection.sendall(str(time.monotonic()).encode())


def speak_first(connection):
    """Closes its half first, then dials the port numbered by the bytes that still arrived."""
    connection.sendall(b"bye")
    connection.shutdown(socket.SHUT_WR)
    signal_host(len(connection.makefile("rb").read()))


def write_read_only(connection):
    try:
        with open("/dev/vdb", "r+b", buffering=0) as disk:
            disk.write(b"x" * 512)
    except OSError as error:
        connection.sendall(error.strerror.encode())


SERVICES = {
    b"c": clock,
    b"d": digest,
    b"D": lambda connection: digest(connection, pause=5),
    b"e": echo,
    b"f": speak_first,
    b"r": write_read_only,
    b"s": swap,
}


def serve(connection):
    with connection:
        SERVICES[connection.recv(1)](connection)


listener = socket.socket(socket.AF_VSOCK)
listener.bind((socket.VMADDR_CID_ANY, 5))
listener.listen(512)
signal_host(1)
while True:
    threading.Thread(target=serve, args=listener.accept()[:1]).start()
