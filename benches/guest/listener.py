"""PID 1 of Firecracker's guest. Runs the code that comes on each connection, and sends its output.

It imports only what is built in or loaded already, so that it adds little to a boot.
"""

import _socket
import io
import os
import sys

listener = _socket.socket(_socket.AF_VSOCK)
listener.bind((_socket.VMADDR_CID_ANY, 5))
listener.listen(16)
# Tells the host that the boot is over.
_socket.socket(_socket.AF_VSOCK).connect_ex((_socket.VMADDR_CID_HOST, 1))

while True:
    connection, _ = listener._accept()  # type: ignore[attr-defined]
    code = b""
    while not code.endswith(b"\0"):
        code += os.read(connection, 65536) or b"\0"
    sys.stdout = output = io.StringIO()
    try:
        exec(code[:-1], {"listener": listener})
    except Exception as error:
        print(repr(error))
    os.write(connection, output.getvalue().encode() + b"\0")
    os.close(connection)
