"""Makes the guest's kernel, and not the host's, copy the pages that a large interpreter writes to.

Python writes to every object that it looks at, so a program's writes are spread all over the heap.
Each would split a huge page of the host's. While a twin shares the heap, they go to fresh pages
that lie together, and the heap stays as it is in the snapshot.
"""

import sys
from _signal import SIG_SETMASK, pthread_sigmask, valid_signals  # type: ignore[import-not-found]

CLONE_PARENT = 0x8000
STACK_BYTES = 16384


class Twin:
    """Make it before the collector is frozen, or its C functions would rule out a quick exit."""

    def __init__(self) -> None:
        ctypes = sys.modules["ctypes"]
        libc = ctypes.CDLL(None)
        self.clone, self.pause = libc.clone, libc.pause
        self.stack = ctypes.byref(ctypes.create_string_buffer(STACK_BYTES), STACK_BYTES)

    def start(self) -> int:
        """Returns its number, or 0. It only sleeps, and is guest-init's child and not ours."""
        mask = pthread_sigmask(SIG_SETMASK, valid_signals())
        pid: int = self.clone(self.pause, self.stack, CLONE_PARENT, None)
        pthread_sigmask(SIG_SETMASK, mask)
        return max(pid, 0)
