"""The page in headless Chromium."""

import re
import shutil

import onnx
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._cli.main import main

from .conftest import converted

MARKUP = "</script><script>alert(1)</script><img src=x onerror=alert(2)>\"'{{7*7}}<!--"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("the browser tests need Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser.new_page(viewport={"width": 1200, "height": 900}, offline=True)
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report or a file. The page must raise no error, open no dialog, and fetch nothing."""
    events = []
    listeners = {
        "pageerror": events.append,
        "console": events.append,
        "dialog": lambda dialog: (events.append(dialog), dialog.dismiss()),
        "request": lambda request: request.is_navigation_request() or events.append(request),
    }
    for name, listener in listeners.items():
        browser.on(name, listener)

    def show(report=None, scheme="light"):
        if report is not None:
            report.save(tmp_path / "page.html")
        browser.emulate_media(color_scheme=scheme)
        browser.goto((tmp_path / "page.html").as_uri())
        return browser

    yield show
    for name, listener in listeners.items():
        browser.remove_listener(name, listener)
    assert events == []


def names(page):
    return page.locator(".row .mono").all_inner_texts()


def row(page, name):
    return page.locator(".row", has=page.get_by_text(name, exact=True))


def cell(page, path):
    return page.locator(f".cell[title^='{path}\\a ']")


def test_folding_zooming_and_details(show, whole):
    page = show(whole.report)
    page.get_by_role("button", name="FLOPs").click()
    assert cell(page, "body").bounding_box()["width"] / cell(page, "head").bounding_box()["width"] == pytest.approx(
        6, 0.03
    )
    assert "layer" not in names(page)
    row(page, "head").click()
    assert "layer" in names(page)
    for words in ("float16[2, 8]", "stable_log_softmax", "conftest.py:", "return self.layer(x).log_softmax(-1)"):
        assert words in page.inner_text("#details")
    page.keyboard.press("ArrowLeft")
    assert "layer" not in names(page)
    cell(page, "body").dblclick()
    assert page.locator("#trail button").all_inner_texts() == ["Net", "body"] and cell(page, "head").count() == 0
    cell(page, "body.2").click()
    assert page.inner_text("#details h3") == "body.2" and "Linear" in page.inner_text(".row[aria-selected=true]")


def test_a_blocker_is_shown_first_with_its_remedy(show, partial, failed):
    for report, mark in ((partial.report, "! gate"), (failed.report, "✕ ")):
        page = show(report)
        assert re.search(r"bessel_j0\(x @ self.weight\)\s+Remedy.*register_decomposition", page.inner_text("#details"))
        assert page.inner_text(".cell.chosen").startswith(mark)
        assert page.locator(".cell.chosen").bounding_box()["width"] > 20


_CONTRASTS = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const light = (colour) => channels(colour).slice(0, 3).map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = (each, colour = getComputedStyle(each).backgroundColor) =>
    channels(colour)[3] === 0 ? behind(each.parentElement) : colour;
  const hasText = (each) => each.checkVisibility() && [...each.childNodes].some((child) => child.data?.trim());
  const ratios = [...document.querySelectorAll("main *")].filter(hasText)
    .map((each) => light(getComputedStyle(each).color) / light(behind(each)));
  return [light(behind(document.body)), Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)))];
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_is_readable_and_colours_have_names(show, whole, partial, failed, scheme):
    for report, tag in ((whole.report, "fp16"), (partial.report, "PyTorch"), (failed.report, "blocker")):
        page = show(report, scheme)
        background, least = page.evaluate(_CONTRASTS)
        assert (background > 0.5) == (scheme == "light") and least >= 4.5
        assert tag in page.locator(".row .tag").all_inner_texts()


def test_names_stay_text(show, tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return {MARKUP: self._modules[MARKUP](x[MARKUP])}

    model = type(MARKUP, (Model,), {})().eval()
    model.add_module(MARKUP, nn.Linear(4, 2))
    error = t2e.BuildError(MARKUP + "\ud800", [t2e.Blocker(*[MARKUP] * 7)])
    for report in (converted(model, t2e.Call({MARKUP: torch.randn(1, 4)})).report, error.report):
        page = show(report)
        assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
        assert MARKUP in names(page) and MARKUP in page.inner_text("header") and MARKUP in page.inner_text("#details")


def test_inline_in_a_notebook(show, whole, tmp_path):
    (tmp_path / "page.html").write_text(
        f"<meta charset=utf-8><h1>Notebook</h1>{whole.report._repr_html_() * 2}", "utf-8"
    )
    page = show()
    first, second = page.frames[1:]
    row(second, "head").click()
    assert ("layer" in names(first), "layer" in names(second), page.locator("h1").count()) == (False, True, 1)


def test_5000_nodes_without_submodules_stay_readable(show, tmp_path):
    nodes = [onnx.helper.make_node("Tanh" if n == 4321 else "Relu", [f"v{n}"], [f"v{n + 1}"]) for n in range(5000)]
    ends = ([onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2])] for name in ("v0", "v5000"))
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", *ends)), tmp_path / "m.onnx")
    assert main(["inspect", str(tmp_path / "m.onnx"), "--html", str(tmp_path / "page.html")]) == 0
    page = show()
    assert "5,000 nodes" in page.inner_text("#verdict") and page.locator("*").count() < 1000
    page.fill("#search", "tanh")
    row(page, "Tanh").click()
    page.fill("#search", "")
    assert {"4301 to 4400", "Tanh"} <= set(names(page)) and "float32[2]" in page.inner_text("#details")
