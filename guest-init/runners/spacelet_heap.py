"""Uses up the free blocks that lie between the objects of a warm Python.

Python allocates those blocks first, so a program's new objects would be spread over hundreds of
the snapshot's pages, each of which must be copied. Once they are gone, new objects lie together.
"""

import sys

# The sizes of Python's own allocator, and then the smallest that it leaves to `malloc`.
BLOCK_SIZES = range(32, 529, 16)
POOL_BYTES = 16384
# Another allocator may never give adjacent blocks.
MAX_BYTES_PER_SIZE = 1 << 20


def use_up_free_blocks() -> "list[object]":
    """Returns objects that must be kept."""
    kept: list[object] = []
    for size in BLOCK_SIZES:
        length = size - sys.getsizeof(b"")
        pool = taken = 0
        for count in range(MAX_BYTES_PER_SIZE // size):
            block = b"\0" * length if length > 0 else count + POOL_BYTES
            kept.append(block)
            taken = taken + size if id(block) // POOL_BYTES == pool else 0
            pool = id(block) // POOL_BYTES
            # So much can only come from a pool that was empty, or nearly so.
            if taken >= POOL_BYTES * 3 // 4:
                break
    return kept
