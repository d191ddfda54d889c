"""Changes one thing after another that an import depends on. Each import must notice."""

import builtins
import os
import sys
import time


def write(path, text):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write(text)


def imported(name):
    __import__(name)
    return sys.modules[name]


# A module beside the program, which a standard module imports.
write("./heapq.py", "heappush = heappop = 'local'")
assert imported("queue").heappush == "local"

# A folder that is added to the path.
write("/tmp/extra/csv/__init__.py", "origin = 'extra'")
sys.path.insert(0, "/tmp/extra")
assert imported("csv").origin == "extra"

# A module that is found only now, and that a standard module tries to import.
write("/tmp/late/_wmi.py", "")
sys.path.append("/tmp/late")
assert imported("platform")._wmi

# An entry of `sys.modules`.
sys.modules["_json"] = None
assert imported("json").scanner.c_make_scanner is None

# An attribute that a module copies.
real, time.perf_counter = time.perf_counter, "replaced"
assert imported("timeit").default_timer == "replaced"
time.perf_counter = real

# An environment variable.
os.environ["PYTHONTZPATH"] = "/zones"
assert imported("zoneinfo").TZPATH == ("/zones",)

# A logger that exists already.
logger = imported("logging").getLogger("concurrent.futures")
assert imported("concurrent.futures")._base.LOGGER is logger

# A module that is imported again.
first = imported("string")
del sys.modules["string"]
assert imported("string") is not first

# Import hooks, which see the imports within an import too.
seen = []


class Finder:
    def find_spec(self, name, path, target):
        seen.append(name)


def logging_import(name, *arguments, real=builtins.__import__):
    seen.append(name)
    return real(name, *arguments)


sys.meta_path.insert(0, Finder())
imported("decimal")
del sys.meta_path[0]
real, builtins.__import__ = builtins.__import__, logging_import
imported("hmac")
builtins.__import__ = real
assert {"numbers", "hashlib"} <= set(seen), seen

# A fork hook, which is in force from the import on.
random = imported("random")
random.seed(1)
if not os.fork():
    os._exit(random.random() == random.Random(1).random())
assert os.wait()[1] == 0

# Files of the standard library, changed in place.
library = os.path.dirname(os.__file__)
os.system(f"echo 'edited = 1' | sudo tee -a {library}/html/entities.py >/dev/null")
assert imported("html.entities").edited
os.system(f"echo 'edited = 1' | sudo tee -a {library}/shlex.py >/dev/null")
assert imported("shlex").edited
print("all noticed")
