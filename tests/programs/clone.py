"""Prints the time, the marks that other clones left, and a value from each random generator."""

import _ssl
import ctypes
import os
import random
import secrets
import tempfile
import time
import uuid

print("time", int(time.time()))

marks = [f"{folder}/mark" for folder in ("/home/user", "/tmp", "/dev/shm")]
print("marks", sum(map(os.path.exists, marks)))
for path in marks:
    with open(path, "w") as mark:
        mark.write("here")
        mark.flush()
        os.fsync(mark)

with open("/dev/urandom", "rb") as device:
    print("urandom", device.read(16).hex())
with open("/proc/sys/kernel/random/boot_id") as boot_id:
    print("boot_id", boot_id.read().strip())
print("getrandom", os.getrandom(16).hex())
print("vdso", os.urandom(16).hex())
print("random", random.random())
print("tempfile", tempfile.mktemp())
print("uuid", uuid.uuid4())
print("secrets", secrets.token_hex())
print("openssl", _ssl.RAND_bytes(16).hex())
arc4random = ctypes.CDLL(None).arc4random
print("arc4random", f"{arc4random()}/{arc4random()}")
