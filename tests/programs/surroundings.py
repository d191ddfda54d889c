"""Prints all that a program can see of how it was started."""

import inspect
import os
import pickle
import signal
import sys
import traceback
import warnings

print(sorted(set(sys.modules) & {"runpy", "random", "json", "sitecustomize"}))
print(__name__, __spec__, __package__, __doc__, [name for name in globals() if "__" in name])
print(globals().get("__file__"), type(globals()["__loader__"]))
print(sys.argv, sys.orig_argv, sys.path, sys.flags, sys.executable)
print(sorted(os.environ.items()), os.getcwd(), os.listdir("/proc/self/fd"))
print([signal.getsignal(number) for number in range(1, 32)])
print([(stream.encoding, stream.errors) for stream in (sys.stdin, sys.stdout, sys.stderr)])
print(len(inspect.stack()), repr(sys.stdin.read()))
traceback.print_stack()
warnings.warn("from above the program", stacklevel=2)


class Point:
    """Pickled by its name in `__main__`."""


print(type(pickle.loads(pickle.dumps(Point()))))
