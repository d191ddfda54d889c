"""A typical first program. The memory that it touches is worth having ready in each sandbox."""

import io

import pandas as pd

frame = pd.read_csv(io.StringIO("name,amount\nx,1\ny,2\nx,3\n"))
print(frame.groupby("name")["amount"].sum())
print(pd.DataFrame({"whole": [1, 2, 3], "real": [0.5, 1.5, 2.5]}).mean())
