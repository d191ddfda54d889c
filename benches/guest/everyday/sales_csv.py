import csv
import io

rows = csv.DictReader(io.StringIO('region,amount\nnorth,10.5\n"south, far",4\nnorth,2.25\n'))
totals = {}
for row in rows:
    totals[row["region"]] = totals.get(row["region"], 0) + float(row["amount"])
output = io.StringIO()
csv.writer(output, lineterminator="\n").writerows(sorted(totals.items()))
print(output.getvalue(), end="")
