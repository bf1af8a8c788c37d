"""Every benchmark in turn, each in its own process. Run nothing else meanwhile."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--data", type=Path, help="a directory with streams/, events/ and metrics/")
parser.add_argument("--nab", type=Path, help="a Python file with load_series and compute_score")
arguments = parser.parse_args()

components = "forest", "detector", "encoder", "reader", "command", "report", "kafka", "service"
commands = [[f"{component}_speed"] for component in components]
commands += [["detector_memory"], ["service_kills"], ["service_soak"], ["hard_cases"]]
if data := arguments.data:
    commands += [
        ["accuracy", data / "streams"],
        ["calibration", data / "streams" / "shuffled"],
        ["series_quality", data],
        ["label_quality", data / "events"],
        ["context", data / "events", *(["--nab", arguments.nab] if arguments.nab else [])],
    ]

environment = os.environ | dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"], "1")
failed_names = []
for name, *options in commands:
    print(f"\n## {name}", flush=True)
    if subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *options], env=environment):
        failed_names.append(name)
sys.exit(f"failed: {', '.join(failed_names)}" if failed_names else 0)
