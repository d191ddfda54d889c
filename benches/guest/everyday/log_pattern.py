import re

LOG = """\
2024-03-01 12:00:01 INFO user=ana@example.com action=login
2024-03-01 12:00:09 ERROR user=bo@example.com action=upload
2024-03-01 12:01:44 INFO user=ana@example.com action=logout
"""
pattern = re.compile(r"(?P<time>\d\d:\d\d:\d\d) (?P<level>[A-Z]+) user=(?P<user>\S+)")
for match in pattern.finditer(LOG):
    print(match.groupdict())
print(re.sub(r"[\w.]+@[\w.]+", "<hidden>", LOG.splitlines()[0]))
