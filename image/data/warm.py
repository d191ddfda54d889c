"""Runs in the warm Python ahead of the snapshot. What it imports stays loaded.

Using each library once also loads what it imports lazily, and fills its caches.
"""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

frame = pd.read_csv(io.StringIO("key,count,size\na,1,0.5\nb,2,1.5\na,3,2.5\n"))
totals = frame.groupby("key").sum()
for shown in (frame, totals, totals["count"], frame.describe(), np.random.default_rng().random(3)):
    repr(shown)
totals.to_html()
totals.to_csv()

totals.plot(kind="bar", title="Totals")
plt.savefig(io.BytesIO(), format="png", bbox_inches="tight")
plt.close("all")
