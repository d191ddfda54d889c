import logging
import sys

logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(levelname)s %(message)s")
log = logging.getLogger("jobs")
for job, size in [("resize", 4), ("upload", 0)]:
    try:
        log.info("%s: %.1f per item", job, 10 / size)
    except ZeroDivisionError as error:
        log.error("%s failed: %s", job, error)
