"""Sets metadata on files, and prints a line with all that each has.

The arguments are a count, that many names and values, and the paths.
"""

import os
import sys

PREFIX = "user.e2b."

end = 2 + 2 * int(sys.argv[1])
for path in sys.argv[end:]:
    for index in range(2, end, 2):
        os.setxattr(path, PREFIX + sys.argv[index], sys.argv[index + 1].encode())
    words = []
    try:
        for name in os.listxattr(path):
            if name.startswith(PREFIX):
                pair = [name.removeprefix(PREFIX), os.fsdecode(os.getxattr(path, name))]
                words += pair if "".join(pair).isprintable() else []
    except OSError:  # It has gone, or is a link to nothing.
        pass
    print(*words, sep="\t")
