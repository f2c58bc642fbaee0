"""What people see in JupyterLab."""

import re
from pathlib import Path

import nbformat
import pytest
from cells import BUILD, LOAD, TRAIN, TRAIN_ON
from lab import PATIENCE_S, jupyter_lab, notebook
from playwright.sync_api import expect

from uplift_nb._frontends.notebook.verdict import DEAF_S

expect.set_options(timeout=PATIENCE_S * 1000)

# The shapes that each chart has drawn.
DRAWN = """() => [...document.querySelectorAll('.uplift-nb-live .bqplot.figure')].map(figure =>
    [...figure.querySelectorAll('path.line, rect.bar')].map(shape => shape.outerHTML).join())"""
# The size of the smallest text, and the words that stick out of the element sideways.
LEGIBILITY = """root => {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), range = new Range();
    const edges = root.getBoundingClientRect(), sizes = [], outside = [];
    while (walker.nextNode()) {
        const text = walker.currentNode;
        range.selectNode(text);
        const box = range.getBoundingClientRect();
        if (!box.width || !text.data.trim()) continue;
        sizes.push(parseFloat(getComputedStyle(text.parentElement).fontSize));
        if (box.right > edges.right + 1 || box.left < edges.left - 1) outside.push(text.data);
    }
    return [Math.min(...sizes), outside];
}"""
HEADLINE, CHARTS = ".uplift-nb-verdict", ".uplift-nb-live"

pytestmark = pytest.mark.slow
in_both_themes = pytest.mark.parametrize("scheme", ["light", "dark"])


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


def expect_verdict(cell):
    verdict = cell.locator(HEADLINE)
    expect(verdict).to_contain_text("Fix:")
    expect(verdict).to_contain_text("map(augment), in fetch_photo, cell 2 line 3")
    expect(verdict.get_by_text("time.sleep(0.005)")).to_be_visible()
    expect(cell.locator(".bqplot")).to_have_count(0)
    timeline = verdict.get_by_alt_text("Step time")
    expect(timeline).to_be_hidden()
    verdict.locator("summary").click()
    assert timeline.evaluate("image => image.decode().then(() => image.width)") > 150
    expect_legible(verdict)


def expect_legible(element):
    smallest_px, outside = element.evaluate(LEGIBILITY)
    assert smallest_px >= 11 and not outside


def watch(tab):
    """Runs the notebook until its third cell's panel is whole."""
    tab.command("notebook:run-all-cells")
    expect(tab.cell(2).locator(HEADLINE)).to_contain_text(
        re.compile("Waiting for input.*fetch_photo")
    )
    tab.page.wait_for_function(f"({DRAWN})().filter(Boolean).length == 3")
    return [figure.bounding_box() for figure in tab.cell(2).locator(".bqplot.figure").all()]


@in_both_themes
def test_the_panel_is_small_and_alive_and_the_verdict_stays(lab, scheme):
    name = f"live-{scheme}.ipynb"
    nbformat.write(notebook(LOAD, BUILD, TRAIN_ON), lab.folder / name)
    with lab.open(name, width=1280, height=800, scheme=scheme) as tab:
        page, cell = tab.page, tab.cell(2)
        assert len({figure["y"] for figure in watch(tab)}) == 1
        changed = f"before => ({DRAWN})().slice(0, 2).every((now, chart) => now != before[chart])"
        for _ in range(2):
            page.wait_for_function(changed, arg=page.evaluate(DRAWN))
        expect(cell.locator(".jp-InputPrompt")).to_have_text("[*]:")
        top, charts = cell.locator(HEADLINE).bounding_box(), cell.locator(CHARTS).bounding_box()
        assert charts["y"] + charts["height"] - top["y"] <= 260
        cell.evaluate("cell => cell.scrollIntoView()")
        expect(cell.locator(HEADLINE)).to_be_in_viewport(ratio=0.95)
        expect(cell.locator("pre", has_text="/2000")).to_be_in_viewport(ratio=0.95)
        assert cell.locator(".jp-OutputArea").first.inner_text().count("/2000") == 1

        tab.command("notebook:interrupt-kernel")
        expect_verdict(cell)
        expect(cell).to_contain_text("KeyboardInterrupt")
        tab.save()
        assert not tab.errors

    # A copy without a kernel, which JupyterLab does not trust, as from a colleague.
    saved = nbformat.read(lab.folder / name, 4)
    saved.metadata.kernelspec = {"name": "", "display_name": ""}
    saved.cells[2].metadata.pop("trusted", None)
    nbformat.write(saved, lab.folder / f"shared-{name}")
    with lab.open(f"shared-{name}", scheme=scheme, kernel=False) as tab:
        expect_verdict(tab.cell(2))


@in_both_themes
def test_in_a_narrow_column_charts_stack_and_text_stays_legible(lab, scheme):
    name = f"narrow-{scheme}.ipynb"
    nbformat.write(notebook(LOAD, BUILD, TRAIN_ON), lab.folder / name)
    with lab.open(name, width=490, scheme=scheme) as tab:
        figures, cell = watch(tab), tab.cell(2)
        assert cell.locator(HEADLINE).bounding_box()["width"] <= 370
        assert len({figure["y"] for figure in figures}) == 3
        for part in (HEADLINE, CHARTS):
            expect_legible(cell.locator(part))
        tab.command("notebook:interrupt-kernel")
        expect_verdict(cell)


@in_both_themes
def test_a_healthy_verdict_is_two_lines_and_the_bar(lab, scheme):
    """Of a recording, since a run on a busy machine is rightly not called healthy."""
    path = Path(__file__).parents[1] / "recordings/healthy/recurrent_model.uplift"
    name = f"healthy-{scheme}.ipynb"
    nbformat.write(notebook(LOAD, f"%uplift report {path}"), lab.folder / name)
    with lab.open(name, width=1280, scheme=scheme) as tab:
        tab.command("notebook:run-all-cells")
        expect(tab.cell(1)).to_contain_text("Healthy")
        assert tab.cell(1).locator(".jp-OutputArea").bounding_box()["height"] < 130


def test_the_panel_outlives_a_callback_that_clears_the_output(lab):
    train = (
        "from IPython.display import clear_output\n"
        "plot = lambda epoch, logs: (clear_output(wait=True), print('loss plot', epoch))\n"
        "callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=plot)]\n"
        "model.fit(train_ds.repeat(4), epochs=50, callbacks=callbacks, verbose=0, shuffle=False)"
    )
    nbformat.write(notebook(LOAD, BUILD, train), lab.folder / "plot.ipynb")
    with lab.open("plot.ipynb") as tab:
        tab.command("notebook:run-all-cells")
        expect(tab.cell(2)).to_contain_text(re.compile("live, provisional.*loss plot [1-9]", re.S))
        tab.page.wait_for_function(f"({DRAWN})().filter(Boolean).length == 3")
        expect(tab.cell(2).locator(HEADLINE)).to_have_count(1)
        tab.command("notebook:interrupt-kernel")
        expect_verdict(tab.cell(2))


def test_a_notebook_that_was_saved_in_training_reopens_to_its_headline(lab):
    nbformat.write(notebook(LOAD, BUILD, TRAIN_ON), lab.folder / "saved.ipynb")
    with lab.open("saved.ipynb") as tab:
        watch(tab)
        tab.save()
    with lab.open("saved.ipynb") as tab:
        expect(tab.cell(2).get_by_text("model not found")).to_be_attached()
        expect(tab.cell(2).get_by_text("model not found")).to_be_hidden()
        expect(tab.cell(2).get_by_text("Waiting for input")).to_be_visible()


@in_both_themes
def test_the_buttons_run_the_experiment_and_start_the_wizard(lab, scheme):
    name = f"buttons-{scheme}.ipynb"
    nbformat.write(notebook(LOAD, BUILD, TRAIN), lab.folder / name)
    with lab.open(name, scheme=scheme) as tab:
        cell = tab.cell(2)
        tab.command("notebook:run-all-cells")
        cell.get_by_role("button", name="Run the experiment").click()
        expect(cell).to_contain_text(re.compile(r"at most \d+ s left"))
        expect(cell).to_contain_text("Input is the limit")
        expect(cell.locator(HEADLINE)).to_contain_text("Confirmed by the")
        tab.page.wait_for_timeout(1000 * (DEAF_S + 0.5))
        cell.get_by_role("button", name="Start the wizard").click()
        expect(cell.locator(".uplift-nb-wizard")).to_be_visible()
        expect(cell.locator(".uplift-nb-wizard select").first).to_be_hidden()
        expect(cell.locator(HEADLINE).first).to_contain_text("Fix:")
        assert not tab.errors


@in_both_themes
def test_a_button_puts_the_changed_cell_below_the_users(lab, scheme):
    name = f"tuned-{scheme}.ipynb"
    nbformat.write(notebook(LOAD, BUILD, TRAIN, "%uplift tune --budget 20"), lab.folder / name)
    with lab.open(name, scheme=scheme) as tab:
        tab.command("notebook:run-all-cells")
        tab.cell(3).get_by_role("button", name="Add the changed cell below cell 2").click()
        expect(tab.cell(2)).to_contain_text("def fetch_photo")
        tab.save()
    cells = [cell.source for cell in nbformat.read(lab.folder / name, 4).cells]
    assert cells[:2] + cells[3:4] == [LOAD, BUILD, TRAIN]
    assert cells[2].startswith(BUILD.partition("rows =")[0]) and "num_parallel_calls" in cells[2]
    compile(cells[2], "the changed cell", "exec")


def test_targets_are_drawn_and_an_experiment_shows_its_progress_and_result(lab):
    cells = LOAD, BUILD, "%uplift on --target median_s=0.02", TRAIN_ON
    nbformat.write(notebook(*cells, "%uplift experiment synthetic-input"), lab.folder / "try.ipynb")
    with lab.open("try.ipynb", width=900) as tab:
        tab.command("notebook:run-all-cells")
        panel = tab.cell(3)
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
        chart = tab.cell(4).locator(".uplift-nb img").last
        assert chart.evaluate("image => image.decode().then(() => image.width)") > 150
        assert not tab.errors


def test_a_front_end_without_bqplot_still_shows_progress_and_the_verdict(lab):
    pytest.importorskip("ipywidgets", minversion="8", reason="before, one broken part hides all")
    nbformat.write(notebook(LOAD, BUILD, TRAIN_ON), lab.folder / "bare.ipynb")
    with lab.open("bare.ipynb", without="bqplot") as tab:
        tab.command("notebook:run-all-cells")
        panel = tab.cell(2)
        expect(panel).to_contain_text(re.compile("Waiting for input.*live, provisional", re.S))
        expect(panel.locator(".bqplot.figure")).to_have_count(0)
        tab.command("notebook:interrupt-kernel")
        expect_verdict(tab.cell(2))
