"""The dashboard of a submitted sweep, in Chromium."""

import json
import shutil
import subprocess
import time
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.distributed.heads import find_free_ports
from tests.support import make_views, run_tmlc, write_table

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
TIMEOUT_SECONDS = 240
pytestmark = [pytest.mark.ray, pytest.mark.nodes, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")]


def wait_until_served(url):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        try:
            return urlopen(url).close()
        except OSError:
            assert time.monotonic() < deadline
            time.sleep(0.5)


def test_the_page_updates_during_a_submitted_job_which_resumes_after_ray_job_stop(head, tmp_path):
    directory, env = head
    data, sweep = write_table(tmp_path / "rows.parquet", *make_views([200, 80, 30], spread=0.4)), tmp_path / "sweep"
    port = find_free_ports()[0]

    def run_ray_job(*arguments):
        subprocess.run(
            ["ray", "job", *map(str, arguments)], env=env, cwd=directory, check=True, timeout=TIMEOUT_SECONDS
        )

    flags = "--data", data, "--out", sweep, "--recipe", "paper", "--time-budget", 3600, "--dashboard-port", port
    run_ray_job("submit", "--no-wait", "--submission-id", "sweep", "--", "python", "jobs/tune.py", *flags)
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        try:
            wait_until_served(url := f"http://127.0.0.1:{port}")
            page.goto(url)
            page.evaluate("window.wasReloaded = false")
            expect(page.locator("#finished")).not_to_have_text(page.inner_text("#finished"))
            expect(page.locator("#effects")).to_contain_text("R (neighbors)")
            expect(page.locator(".trial[data-state=running]").first).to_be_visible()
            expect(page.locator(".trial polyline").first).to_be_attached()
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
        finally:
            run_ray_job("stop", "sweep")
        expect(page.locator("#disconnected")).to_be_visible()
        assert page.evaluate("window.wasReloaded") is False and not errors

    stopped = {file.name: file.read_text() for file in (sweep / "trials").glob("*.json")}
    budget = json.loads((sweep / "search.json").read_text())["seconds"] + 20  # the deadline ends the resumed search
    completed = run_tmlc("tune", "--data", data, "--out", sweep, "--resume", "--time-budget", budget, env=env)
    assert f"after {len(stopped)} trials" in completed.stderr and (sweep / "model").is_dir()
    assert stopped and all((sweep / "trials" / name).read_text() == text for name, text in stopped.items())
