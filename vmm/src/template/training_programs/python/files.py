import datetime
import os
import pathlib
import sys
import time

started = time.perf_counter()
path = pathlib.Path("journal.txt")
with open(path, "w") as file:
    print(datetime.datetime.now().isoformat(), datetime.timedelta(hours=36), file=file)
print(path.read_text().split(), os.path.getsize(path), path.suffix)
os.remove(path)
try:
    int("soon")
except ValueError as error:
    print(f"{type(error).__name__}: {error}", time.perf_counter() - started, file=sys.stderr)
