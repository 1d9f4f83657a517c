from pkgutil import resolve_name

from benchmarks.__main__ import NAMES
from benchmarks.trust import ABLATIONS
from tests.support import ROOT


def test_ci_runs_every_benchmark():
    scripts = {path.stem for path in (ROOT / "benchmarks").glob("[a-z]*.py") if "__main__" in path.read_text()}
    assert scripts == set(NAMES)


def test_every_ablation_patches_an_existing_name():
    targets = [target for settings in ABLATIONS.values() for target, _ in settings.get("patches", [])]
    assert targets and all(resolve_name(f"tmlc_dist.{target}") is not None for target in targets)
