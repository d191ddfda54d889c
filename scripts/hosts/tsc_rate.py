"""Prints "steady" if the TSC runs at the rate that the guest's kernel found when it booted."""

import ctypes
import mmap
import time

# rdtsc; shl rdx, 32; or rax, rdx; ret
CODE = bytes.fromhex("0f31 48c1e220 4809d0 c3")
TOLERANCE = 0.1

page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
page.write(CODE)
read_tsc = ctypes.CFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(page)))


def read_clocks() -> tuple[int, int]:
    """The TSC and the monotonic clock at one moment: the closest of several tries."""
    tries = [(read_tsc(), time.monotonic_ns(), read_tsc()) for _ in range(8)]
    ticks, nanoseconds, _ = min(tries, key=lambda reading: reading[2] - reading[0])
    return ticks, nanoseconds


with open("/proc/cpuinfo") as cpuinfo:
    boot_mhz = next(float(line.split(":")[1]) for line in cpuinfo if line.startswith("cpu MHz"))
first_ticks, first_nanoseconds = read_clocks()
time.sleep(0.1)
last_ticks, last_nanoseconds = read_clocks()
mhz = 1000 * (last_ticks - first_ticks) / (last_nanoseconds - first_nanoseconds)
print("steady" if abs(mhz / boot_mhz - 1) < TOLERANCE else f"{mhz:.0f} MHz, not {boot_mhz:.0f}")
