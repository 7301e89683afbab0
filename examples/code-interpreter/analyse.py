"""Loads data into a Jupyter kernel, plots it, and resamples it in forks of that kernel.

eval "$(aenv env)"
pip install e2b-code-interpreter
python examples/code-interpreter/analyse.py
"""

import base64
from pathlib import Path

from e2b_code_interpreter import Execution, Sandbox

SALES = "month,units\n1,120\n2,135\n3,128\n4,160\n5,171\n6,169\n7,204\n8,215\n"

PLOT = """
import matplotlib.pyplot as plt
import numpy
import pandas

sales = pandas.read_csv("sales.csv")
sales.plot(x="month", y="units", title="Sales")
plt.show()
"""

RESAMPLE = """
samples = (sales.sample(frac=1, replace=True) for _ in range(50))
slopes = [numpy.polyfit(sample.month, sample.units, 1)[0] for sample in samples]
f"{numpy.mean(slopes):.4f} ± {numpy.std(slopes):.4f} more units a month"
"""


def run(sandbox: Sandbox, code: str) -> Execution:
    execution = sandbox.run_code(code)
    if execution.error:
        raise SystemExit(execution.error.traceback)
    return execution


with Sandbox.create() as sandbox:
    sandbox.files.write("sales.csv", SALES)
    [plot] = [result.png for result in run(sandbox, PLOT).results if result.png]
    Path("sales.png").write_bytes(base64.b64decode(plot))
    print("wrote sales.png")

    # Each fork has `sales` and the imports in memory already, and random numbers of its own.
    for index, fork in enumerate(sandbox.fork(count=4, timeout=120)):
        if isinstance(fork, Exception):
            raise fork
        with fork:
            print(f"fork {index}: {run(fork, RESAMPLE).text}")
