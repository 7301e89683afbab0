"""Runs the hidden tests, and prints the score. The code under test can print and exit too, so only a report counts."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

with tempfile.TemporaryDirectory() as folder:
    report = Path(folder, "report.xml")
    # six's test of its moved modules needs Tk and gdbm.
    pytest = [sys.executable, "-m", "pytest", "-q", "hidden_tests", "-k", "not test_move_items", f"--junitxml={report}"]
    subprocess.run(pytest, env=os.environ | {"PYTHONPATH": "src"}, stdout=sys.stderr, check=False)
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []

failed = sum(any(part.tag in ("failure", "error") for part in case) for case in cases)
print(json.dumps({"score": int(bool(cases) and not failed), "failed": failed}))
