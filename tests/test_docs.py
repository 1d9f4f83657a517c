"""The examples in the docs run, and their commands, links and settings are valid."""

import re
import shlex
import subprocess
import sys

import pandas as pd
import pytest

from tests.support import ROOT
from tests.support.images import save_backbone
from tmlc_dist import opinions
from tmlc_dist.cli import build_parser, main
from tmlc_dist.config import Config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/explain.md", "docs/production.md"])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in extract_code_blocks(page, "python"):
        exec(block, namespace)
    assert len(namespace["model"].classes_) > 1


def test_command_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for program, *arguments in map(shlex.split, extract_code_blocks("docs/commands.md", "bash")[0].splitlines()):
        assert (main(arguments) if program == "tmlc" else subprocess.call([sys.executable, *arguments])) == 0
    assert (tmp_path / "answers.csv").read_text().count("\n") == 179


@pytest.fixture
def run_guide(tmp_path, monkeypatch, capsys):
    """A function that runs a guide in an empty directory and returns its stdout.

    Its `python` and `bash` blocks run in order. A Python block that starts with a file's name is saved as that file.
    """

    def run_guide(guide):
        text, namespace = (ROOT / "docs/guides" / guide).read_text(), {}
        for language, block in re.findall(r"^```(python|bash)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if language == "bash":
                for program, *arguments in map(shlex.split, block.replace("\\\n", " ").splitlines()):
                    assert program == "tmlc" and main(arguments) == 0, arguments
            elif file := re.match(r"# (\w+\.py)\n", block):
                (tmp_path / file[1]).write_text(block)
            else:
                exec(block, namespace)
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path])  # --plugin adds to it, and to the fusion rules
    monkeypatch.setattr(opinions, "FUSIONS", dict(opinions.FUSIONS))
    yield run_guide
    sys.modules.pop("my_methods", None)


def test_the_research_guide_adds_a_method_to_the_table(run_guide, tmp_path):
    assert "480 rows, 2 views" in run_guide("research.md")
    assert pd.read_csv("comparison/results.csv").groupby("name").size().to_dict() == dict.fromkeys(
        ["TMLC", "TMLC-paper", "TMC", "Logistic", "Certainty"], 2
    )
    assert "Certainty" in (tmp_path / "comparison/table1.tex").read_text()


def test_the_study_guide_keeps_patients_together_and_classifies_new_ones(run_guide):
    output = run_guide("study.md")
    assert "Groups: 150, from 'patient_id'" in output and "lacks 60 of the samples" in output
    assert pd.read_parquet("run/holdout.parquet").groupby("group")["fold"].nunique().max() == 1
    expected = ["luminal"] * 24 + ["basal"] * 10 + ["rare"] * 6
    assert (pd.read_csv("answers.csv")["prediction"] == expected).mean() > 0.8


def test_the_pipeline_guide_routes_new_tickets(run_guide):
    run_guide("pipeline.md")
    routed, expected = pd.read_parquet("routed.parquet"), pd.read_parquet("next_week.parquet")["queue"]
    assert routed["abstain"].mean() < 0.2
    assert (routed["prediction"] != expected)[~routed["abstain"]].mean() < 0.08


def test_the_images_guide_classifies_new_images(run_guide, tmp_path, monkeypatch):
    monkeypatch.setattr("tmlc_dist.data.encoders.image.DEFAULT_IMAGE_MODEL", save_backbone(tmp_path / "backbone"))
    assert "Read as images" in run_guide("images.md")
    predictions = pd.read_csv("predictions.csv")
    assert (predictions["prediction"] == predictions["id"].str.partition("/")[0]).mean() > 0.8


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages
def test_every_command_parses_and_every_link_resolves(page):
    text = page.read_text().replace("\\\n", " ")
    command = r"^(?:ray job submit .*?-- )?(?:tmlc |python jobs/(\w+)\.py )(.*)$"
    for job, arguments in re.findall(command, text, re.MULTILINE):
        assert build_parser().parse_args(shlex.split(f"{job} {arguments}", comments=True)).run
    for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in extract_anchors(target), f"{link}#{anchor}"


def test_every_setting_is_documented():
    text = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Config.model_fields if f"`{name}`" not in text] == []
