"""Run every benchmark, or the named ones, in sequence. Each also runs separately, as `python -m benchmarks.NAME`."""

import argparse
import os
import subprocess
import sys

NAMES = [
    "training",
    "products",
    "transforms",
    "interfaces",
    "prediction",
    "overhead",
    "oversampling",
    "convert",
    "embedding",
    "sweep",
    "search",
    "workers",
    "scale",
    "shapes",
    "gpu",
    "fashion",
    "trust",
    "promises",
    "explain",
    "serving",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--tiny", action="store_true", help="only check that they run; the results are not meaningful")
    arguments, failed = parser.parse_args(), []
    if arguments.tiny:
        os.environ["BENCHMARK_TINY"] = "1"
    for name in arguments.names:
        print(f"== {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
