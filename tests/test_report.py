import json
import os
import shutil

import getdist
import numpy as np
import pytest
from conftest import HOSTILE
from playwright.sync_api import sync_playwright

from skysieve.inference.chains import safe_names
from skysieve.report.words import plus_minus


def test_results_are_strict_json_with_the_promised_keys(box_run):
    results = json.loads((box_run.path / "results.json").read_text(), parse_constant=pytest.fail)
    assert (results["format_version"], results["n_simulations"], results["n_fields"]) == (
        3,
        400,
        800,
    )
    assert results["scales"] == [4, 8, "inf"]
    assert isinstance(results["coverage"]["passes"], bool)
    sky, loud, suite, universe = results["observations"].values()
    assert sky["p_values"] == box_run.check(box_run.path.parent / "sky.npy").p_values[0].tolist()
    assert (sky["passes"], sky["trusted_scale"], loud["passes"]) == (True, "inf", False)
    assert np.shape(suite["p_values"]) == (3, 3)
    assert len(suite["passes"]) == len(suite["trusted_scale"]) == len(suite["p_value"]) == 3
    assert (universe["n_fields"], universe["passes"], universe["approximate"]) == (10, True, True)
    assert universe["constraints"]["a"]["std"] < sky["constraints"]["a"]["std"] / 1.5
    assert "power at k" in loud["diagnosis"]["causes"][0]["text"]
    assert sky["diagnosis"] is None


def test_getdist_reads_the_chains(box_run):
    sky = box_run.results["observations"]["sky"]
    chain = getdist.loadMCSamples(str(box_run.path / sky["chains"][0]), no_cache=True)
    assert chain.getParamNames().list() == ["a", "b"]
    assert (chain.ranges.getLower("a"), chain.ranges.getUpper("a")) == (-1, 1)
    assert chain.mean("b") == pytest.approx(sky["constraints"]["b"]["mean"])
    log_p = box_run.posterior(box_run.path.parent / "sky.npy").log_prob(chain.samples)[0]
    np.testing.assert_allclose(chain.loglikes, -log_p, atol=1e-3)


def test_names_become_distinct_harmless_file_names():
    words = safe_names(["sky", "sky_1", "Map", "map", "../x", "a b", "a/b", "Omega_m"])
    assert (words["sky"], words["Omega_m"]) == ("sky", "Omega_m")
    assert words["sky_1"] != "sky_1"
    assert len({word.lower() for word in words.values()}) == 8
    assert not set("./ ") & set("".join(words.values()))


def test_constraints_are_rounded_to_their_errors():
    assert plus_minus(0.30123, 0.0456) == "0.301 ± 0.046"
    assert plus_minus(2.1034e-9, 3.1e-11) == "(2.103 ± 0.031)e-9"
    assert plus_minus(12345.6, 234.0) == "12350 ± 230"


def test_the_page_in_a_browser(box_run):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    quiet = ["--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        page, requests, errors = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(address := (box_run.path / "report.html").as_uri())

        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert not errors
        assert page.locator("p").first.inner_text().startswith("The simulations describe “sky”")
        assert HOSTILE in page.locator(".sentence").nth(1).inner_text()
        assert page.title() == "skysieve report"
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == page.locator("figcaption").count() >= 15
        assert min(widths) > 400
        assert page.locator(".constraints").first.bounding_box()["y"] < 400
        assert not page.locator("details[open]").count()
        for fold in page.locator("summary").all():
            fold.click()
        assert "torch" in page.locator(".note").last.inner_text()
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
