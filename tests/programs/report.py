"""Totals sales.csv by region, into totals/by_region.json."""

import csv
import json
import os
from collections import Counter

totals = Counter()
with open("sales.csv", newline="") as sales:
    rows = csv.reader(sales)
    next(rows)
    for region, cents, _note in rows:
        totals[region] += int(cents)

os.mkdir("totals")
with open("totals/by_region.json", "w") as result:
    json.dump(totals, result)
print(rows.line_num - 1, "rows")
