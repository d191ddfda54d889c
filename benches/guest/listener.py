"""PID 1 of Firecracker's guest. Runs the code that comes on each connection, and sends its output.

It imports only what is built in or loaded already, so that it adds little to a boot.
"""

import _socket
import io
import os
import sys

# With no console the standard descriptors are closed, and no socket may take their numbers.
for _ in range(3):
    os.open("/", os.O_RDONLY)
listener = _socket.socket(_socket.AF_VSOCK)
listener.bind((_socket.VMADDR_CID_ANY, 5))
listener.listen(16)
sys.modules["listener"] = sys.modules["__main__"]
sys.argv[:] = ["-c"]
sys.stderr = io.StringIO()
# Tells the host that the boot is over.
_socket.socket(_socket.AF_VSOCK).connect_ex((_socket.VMADDR_CID_HOST, 1))

while True:
    connection, _ = listener._accept()  # type: ignore[attr-defined]
    code = b""
    while not code.endswith(b"\0"):
        code += os.read(connection, 65536) or b"\0"
    sys.stdout = output = io.StringIO()
    sys.modules["__main__"] = main = type(sys)("__main__")
    try:
        exec(code[:-1], vars(main))
    except SystemExit as ending:
        if ending.code:
            print(repr(ending))
    except Exception as error:
        print(repr(error))
    os.write(connection, output.getvalue().encode() + b"\0")
    os.close(connection)
