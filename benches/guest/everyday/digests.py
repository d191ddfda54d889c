import base64
import hashlib

data = b"The quick brown fox"
print(hashlib.sha256(data).hexdigest())
print(hashlib.md5(data).hexdigest())
print(base64.b64encode(data).decode())
