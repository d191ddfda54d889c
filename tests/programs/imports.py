"""Imports standard modules one by one, and prints all that each import has changed."""

import atexit
import sys

NAMES = "json re random typing dataclasses urllib.parse logging concurrent.futures unittest"
NAMES += " concurrent.futures.thread xml xml.etree.ElementTree json.tool asyncio unittest.mock"

hooks = atexit._ncallbacks()
print(len(sys.meta_path), len(sys.path_hooks), __import__)
for name in NAMES.split():
    before = set(sys.modules)
    __import__(name)
    added = [other for other in sys.modules if other not in before]
    print(name, "adds", added, "and", atexit._ncallbacks() - hooks, "exit hooks")
    for other in added:
        print(other, sorted(vars(sys.modules[other])))
    if logging := sys.modules.get("logging"):
        loggers = logging.root.manager.loggerDict.items()
        print(sorted((key, repr(getattr(logger, "parent", None))) for key, logger in loggers))

print("started within the hour:", logging.makeLogRecord({}).relativeCreated < 3600e3)
