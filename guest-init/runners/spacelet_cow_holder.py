"""Makes the guest's kernel, and not the host's, copy the pages that a large interpreter writes to.

Python writes to every object that it looks at, so a program's writes are spread all over the heap.
Each write would split one of the host's huge pages. While a sleeping clone, the copy-on-write
holder, shares the heap, the guest's kernel copies the written pages to fresh pages that lie
together, and the heap stays as it is in the snapshot.
"""

import sys
from _signal import SIG_SETMASK, pthread_sigmask, valid_signals  # type: ignore[import-not-found]

CLONE_PARENT = 0x8000
STACK_BYTES = 16384


class CowHolder:
    """Create it before `gc.freeze`, or its C functions would rule out a quick exit."""

    def __init__(self) -> None:
        ctypes = sys.modules["ctypes"]
        libc = ctypes.CDLL(None)
        self.clone = libc.clone
        self.pause = libc.pause
        self.stack = ctypes.byref(ctypes.create_string_buffer(STACK_BYTES), STACK_BYTES)

    def start(self) -> int:
        """Returns the clone's pid, or 0. The clone only sleeps, and its parent is guest-init."""
        mask = pthread_sigmask(SIG_SETMASK, valid_signals())
        pid: int = self.clone(self.pause, self.stack, CLONE_PARENT, None)
        pthread_sigmask(SIG_SETMASK, mask)
        return max(pid, 0)
