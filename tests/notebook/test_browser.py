"""What people see in JupyterLab."""

import re

import nbformat
import pytest
from cells import BUILD, LOAD, TRAIN_ON
from lab import PATIENCE_S, jupyter_lab, notebook
from playwright.sync_api import expect

expect.set_options(timeout=PATIENCE_S * 1000)

# The shapes that each of the four charts has drawn.
DRAWN = """() => [...document.querySelectorAll('.uplift-nb-live .bqplot.figure')].map(figure =>
    [...figure.querySelectorAll('path.line, rect.bar')].map(shape => shape.outerHTML).join())"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


def expect_verdict(cell):
    verdict = cell.locator(".uplift-nb")
    expect(verdict).to_contain_text("Fix:")
    expect(verdict).to_contain_text("map(augment), in fetch_photo, cell 2 line 3")
    expect(verdict.locator("img")).to_have_count(5)
    for image in verdict.locator("img").all():
        assert image.evaluate("image => image.decode().then(() => image.width)") > 200
    expect(cell.locator(".bqplot")).to_have_count(0)


@pytest.mark.slow
def test_charts_change_while_a_cell_trains_and_the_verdict_stays(lab):
    nbformat.write(notebook(LOAD, BUILD, TRAIN_ON), lab.folder / "live.ipynb")
    with lab.open("live.ipynb", width=900) as tab:
        page, cell = tab.page, tab.cell(2)
        tab.command("notebook:run-all-cells")
        panel = cell.locator(".uplift-nb-live")
        expect(panel).to_contain_text(re.compile("Waiting for input.*fetch_photo"))
        page.wait_for_function(f"({DRAWN})().filter(Boolean).length == 4")
        for _ in range(3):
            changed = f"before => ({DRAWN})().every((now, chart) => now != before[chart])"
            page.wait_for_function(changed, arg=page.evaluate(DRAWN))
        expect(cell.locator(".jp-InputPrompt")).to_have_text("[*]:")
        expect(page.locator(".uplift-nb-live")).to_have_count(1)
        assert panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth + 1")
        assert cell.locator(".jp-OutputArea").first.inner_text().count("/2000") == 1

        tab.command("notebook:interrupt-kernel")
        expect_verdict(cell)
        expect(cell).to_contain_text("KeyboardInterrupt")
        tab.save()
        assert not tab.errors

    saved = nbformat.read(lab.folder / "live.ipynb", 4)
    assert "widget-view" not in str(saved)
    # A copy without a kernel, changed so that JupyterLab no longer trusts it, as from a colleague.
    saved.metadata.kernelspec = {"name": "", "display_name": ""}
    saved.cells[2].metadata.pop("trusted", None)
    nbformat.write(saved, lab.folder / "shared.ipynb")
    with lab.open("shared.ipynb", scheme="dark", kernel=False) as tab:
        expect_verdict(tab.cell(2))


@pytest.mark.slow
def test_targets_are_drawn_and_an_experiment_shows_its_progress_and_result(lab):
    cells = LOAD, BUILD, "%uplift on --target median_s=0.02", TRAIN_ON
    nbformat.write(notebook(*cells, "%uplift experiment synthetic-input"), lab.folder / "try.ipynb")
    with lab.open("try.ipynb", width=900) as tab:
        tab.command("notebook:run-all-cells")
        panel = tab.cell(3).locator(".uplift-nb-live")
        expect(panel).to_contain_text("Target missed: median step")
        expect(panel.locator(".bqplot.figure").nth(1).locator("path.line")).to_have_count(1)
        expect(panel).to_contain_text("Waiting for input")
        tab.command("notebook:interrupt-kernel")
        expect(tab.cell(3)).to_contain_text("KeyboardInterrupt")
        expect(tab.cell(4).locator(".jp-InputPrompt")).not_to_have_text("[*]:")

        tab.cell(4).locator(".jp-InputPrompt").click()
        tab.command("notebook:run-cell")
        expect(tab.cell(4)).to_contain_text(re.compile(r"at most \d+ s left"))
        expect(tab.cell(4)).to_contain_text("Input is the limit")
        expect(tab.cell(4)).not_to_contain_text("s left")
        chart = tab.cell(4).locator(".uplift-nb img")
        assert chart.evaluate("image => image.decode().then(() => image.width)") > 400
        assert not tab.errors


@pytest.mark.slow
def test_a_front_end_without_bqplot_still_shows_progress_and_the_verdict(lab):
    pytest.importorskip("ipywidgets", minversion="8", reason="before, one broken part hides all")
    nbformat.write(notebook(LOAD, BUILD, TRAIN_ON), lab.folder / "bare.ipynb")
    with lab.open("bare.ipynb", without="bqplot") as tab:
        tab.command("notebook:run-all-cells")
        panel = tab.cell(2).locator(".uplift-nb-live")
        expect(panel).to_contain_text(re.compile("Waiting for input.*Under the run", re.S))
        expect(panel.locator(".bqplot.figure")).to_have_count(0)
        tab.command("notebook:interrupt-kernel")
        expect_verdict(tab.cell(2))
