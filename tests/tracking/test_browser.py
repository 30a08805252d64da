"""What a person finds in MLflow's pages."""

import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import raytrain
from tests.support.images import IMAGES
from tests.support.ranks import KillAfter, finish_on, train_on
from tests.support.runs import curve
from tests.support.servers import require

_TIMEOUT_MS = 120_000


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(chromium, "Chromium")
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1600, "height": 1000})
        page.set_default_timeout(_TIMEOUT_MS)
        yield page
        browser.close()


@pytest.mark.usefixtures("images")
def test_a_resumed_run_shows_its_settings_one_continuous_curve_and_its_pictures(page, mlflow_server, workspace):
    settings = {"model.kind": "convnet", "model.hidden": 37, "checkpoint.every_steps": 4, "train.steps": 21}
    assert train_on(1, settings, config=IMAGES, setup=KillAfter(10)) == [None]
    tracked = {"tracking.uri": mlflow_server, "tracking.experiment": workspace.name}
    raytrain.sync("run", tracked)
    assert finish_on(2, settings, tracked, config=IMAGES).attempts == 2

    page.goto(raytrain.sync("run")["view"])
    expect(page.get_by_role("row").filter(has_text="model.hidden")).to_contain_text("37")
    expect(page.get_by_text("raytrain.attempts").locator("..")).to_contain_text("2")

    page.get_by_role("tab", name="Model metrics").click()
    page.get_by_placeholder("Search metric charts").fill("train/loss")
    expect(page.get_by_text("run (train/loss)")).to_be_visible()
    plot = page.locator(".js-plotly-plot")
    expect(plot).to_have_count(1)
    expect(plot.locator("path.js-line").first).to_be_attached()
    # The second trace is the first before smoothing.
    steps, losses = plot.evaluate("plot => [plot.data[0].x, plot.data[0].y]")
    assert steps == list(range(1, 22))
    assert losses == pytest.approx(list(curve("train/loss").values()))

    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("samples", exact=True).click()
    for step in (7, 21):  # One from each attempt.
        name = f"step-{step:08d}-valid-confusion.png"
        page.get_by_text(name, exact=True).click()
        expect(page.get_by_alt_text(f"samples/{name}")).to_have_js_property(
            "naturalWidth", Image.open(f"run/samples/{name}").width
        )
