"""The wizard, clicked through in a real browser."""

import re

import nbformat
import pytest
from cells import BUILD, LOAD, TRAIN, TRAIN_ON
from lab import PATIENCE_S, jupyter_lab, notebook
from playwright.sync_api import expect

from uplift_nb._frontends.wizard.start import DEAF_S

expect.set_options(timeout=PATIENCE_S * 1000)

WIZARD, FIXED = "%uplift wizard", "With the fix, "
JOB = """\
import keras, numpy as np, tensorflow as tf
x, y = np.ones((4096, {width}), "float32"), np.ones((4096, 1), "float32")
train_ds = tf.data.Dataset.from_tensor_slices((x, y)).batch({batch})
layers = [keras.layers.Dense({width}, "relu") for _ in range(2)]
model = keras.Sequential([keras.Input(({width},)), *layers, keras.layers.Dense(1)])
model.compile("sgd", "mse")
"""
TORCH = """\
import time, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 480

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.ones(4), torch.ones(1)

network = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(network.parameters(), 0.01)
loader = torch.utils.data.DataLoader(Rows(), batch_size=8)
for x, y in loader:
    optimizer.zero_grad()
    (network(x) - y).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


in_both_themes = pytest.mark.parametrize("scheme", ["light", "dark"])


class Wizard:
    def __init__(self, tab, index, *, runs_all=True):
        self.tab, self.cell = tab, tab.cell(index)
        self.box = self.cell.locator(".uplift-nb-wizard")
        self.clicks = 0
        if runs_all:
            tab.command("notebook:run-all-cells")
        else:
            tab.cell(index + 1).locator(".jp-InputArea-editor").click()
            tab.command("notebook:run-all-above")
        self.expect("Which training is slow?")

    def expect(self, words):
        is_whole_run = words in ("How it was found", FIXED)
        expect(self.box).to_contain_text(
            words, timeout=PATIENCE_S * (2000 if is_whole_run else 500)
        )

    def button(self, label):
        """Waits as a person would, so that the click is not taken for half of a double click."""
        button = self.box.get_by_role("button", name=label)
        expect(button).to_be_visible()
        self.tab.page.wait_for_timeout(DEAF_S * 1000 + 200)
        return button

    def click(self, label, then):
        self.button(label).click()
        self.clicks += 1
        self.expect(then)

    def expect_legible(self, scheme):
        """No text has a colour of its own that would vanish in this theme."""
        reds = self.box.evaluate(
            """box => [...box.querySelectorAll('.uplift-nb b, .uplift-nb code, .uplift-nb li')]
                .map(each => parseInt(getComputedStyle(each).color.match(/\\d+/)[0]))"""
        )
        assert reds and all((red > 128) == (scheme == "dark") for red in reds)

    def run_cell(self, index):
        self.tab.cell(index).locator(".jp-InputArea-editor").click()
        self.tab.command("notebook:run-cell")

    def value(self, code):
        """What the kernel prints for it."""
        return self.tab.page.evaluate(
            """async code => {
                const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel
                const request = kernel.requestExecute({code: '', user_expressions: {it: code}})
                const reply = await request.done
                return reply.content.user_expressions.it.data['text/plain']
            }""",
            code,
        )


def test_the_live_panel_draws_and_then_the_wizard_is_clicked_through(lab):
    nbformat.write(notebook(LOAD, BUILD, WIZARD, TRAIN_ON), lab.folder / "quick.ipynb")
    with lab.open("quick.ipynb", height=2400) as tab:
        wizard = Wizard(tab, 2)
        panel = tab.cell(3).locator(".uplift-nb-live")
        expect(tab.cell(3)).to_contain_text("Waiting for input")
        expect(panel.locator(".bqplot.figure").first).to_be_attached()
        tab.command("notebook:interrupt-kernel")
        expect(tab.cell(3)).to_contain_text("fetch_photo")
        expect(panel).to_have_count(0)
        wizard.click("Next", "How fast should it be?")
        wizard.click("Skip", "Measure a baseline")
        wizard.click("Run this test", "Baseline: Waiting for input")
        wizard.click("Skip", "Reading, or preparing?")
        wizard.click("Back", "Is it the data?")
        expect(wizard.box).not_to_contain_text("Reading, or preparing?")
        assert not tab.errors


@pytest.mark.slow
@in_both_themes
def test_an_input_bound_job_is_made_faster_in_five_clicks(lab, scheme):
    nbformat.write(notebook(LOAD, BUILD, TRAIN, WIZARD), lab.folder / "input.ipynb")
    with lab.open("input.ipynb", height=2400, scheme=scheme) as tab:
        wizard = Wizard(tab, 3)
        weights = wizard.value("model.get_weights()")
        expect(wizard.box.get_by_label("Model")).to_have_value(re.compile("last.run"))
        wizard.click("Next", "How fast should it be?")
        wizard.box.get_by_label("Times as fast").fill("1.5")
        wizard.box.get_by_label("Examples a second").fill("1,000,000")
        wizard.click("Run it all", re.compile(r"at most \d+ s left"))
        wizard.expect("How it was found")
        for words in (
            "Waiting for input",
            "fetch_photo",
            "(at least 1,000,000)",
            "Target met: speedup",
            "Try a cache",
        ):
            wizard.expect(words)
        wizard.expect(re.compile(r"\+.*map\(augment, num_parallel_calls|\+.*cache\(\)"))
        expect(wizard.box).not_to_contain_text("_input_dataset")
        wizard.expect_legible(scheme)
        wizard.click("Keep the dataset", "now holds")
        assert wizard.value("tuned_ds is not train_ds and len(list(tuned_ds))") == "20"
        assert wizard.value("model.get_weights()") == weights

        tab.save()
        assert FIXED in str(nbformat.read(lab.folder / "input.ipynb", 4))
        wizard.button("Done").click()
        expect(wizard.box).to_have_count(0)
        expect(wizard.cell.get_by_text(FIXED)).to_be_visible()
        wizard.cell.get_by_role("button", name="Add the changed cell").click()
        expect(tab.cell(2)).to_contain_text("def fetch_photo")
        tab.save()
        assert not tab.errors and wizard.clicks + 2 <= 5
    assert "widget-view" not in str(nbformat.read(lab.folder / "input.ipynb", 4).cells[-1])


@pytest.mark.slow
@in_both_themes
def test_results_outlast_a_fit_a_skipped_test_and_a_new_job(lab, scheme):
    cells = LOAD, BUILD, TRAIN, WIZARD, f"{TRAIN}\n'trained'", f"{BUILD}{TRAIN}"
    nbformat.write(notebook(*cells), lab.folder / "kept.ipynb")
    with lab.open("kept.ipynb", height=2400, scheme=scheme) as tab:
        wizard = Wizard(tab, 3, runs_all=False)
        wizard.click("Next", "How fast should it be?")
        wizard.click("Skip", "Measure a baseline")
        wizard.click("Run this test", "Is it the data?")
        for words in ("Reading, or preparing?", "Try prefetching", "Try working in parallel"):
            wizard.click("Skip", words)
        wizard.run_cell(4)
        expect(tab.cell(4).locator(".jp-OutputArea")).to_contain_text("trained")
        wizard.click("Run this test", "Try a cache")
        wizard.click("Skip", "Put it together")
        wizard.click("Skip", "The best that was measured")
        wizard.click("Back", "This searches for")

        wizard.run_cell(5)
        expect(wizard.box.get_by_role("alert")).to_contain_text("The job has changed")
        expect(wizard.box.get_by_role("button", name="Run this test")).to_be_hidden()
        wizard.expect_legible(scheme)
        wizard.click("Finish with the results so far", "The best that was measured")
        wizard.click("Go on with the new job", "Measure a baseline")
        expect(wizard.box.get_by_role("alert")).to_have_count(0)
        wizard.click("Run this test", "Baseline: Waiting for input")
        assert not tab.errors


@pytest.mark.slow
@in_both_themes
def test_a_pytorch_loop_with_two_clicks(lab, scheme):
    pytest.importorskip("torch")
    nbformat.write(notebook(LOAD, TORCH, WIZARD), lab.folder / "torch.ipynb")
    with lab.open("torch.ipynb", height=2400, scheme=scheme) as tab:
        wizard = Wizard(tab, 2)
        wizard.click("Run it all", FIXED)
        wizard.expect_legible(scheme)
        wizard.button("Add the changed cell").click()
        code = tab.cell(2).locator(".jp-InputArea-editor")
        expect(code).to_contain_text("batch_size=8, num_workers=")
        assert not tab.errors


@pytest.mark.slow
def test_a_notebook_that_was_saved_in_the_wizard_says_how_to_go_on(lab):
    nbformat.write(notebook(LOAD, WIZARD), lab.folder / "open.ipynb")
    with lab.open("open.ipynb") as tab:
        Wizard(tab, 1)
        tab.save()
    with lab.open("open.ipynb") as tab:
        expect(tab.cell(1).get_by_text("run the cell again")).to_be_visible()


@pytest.mark.slow
def test_a_question_is_answered_with_a_click(lab):
    opaque = BUILD.replace("return row", "return __import__('copy').copy(row)")
    nbformat.write(notebook(LOAD, opaque, TRAIN, WIZARD), lab.folder / "question.ipynb")
    with lab.open("question.ipynb", height=2400) as tab:
        wizard = Wizard(tab, 3)
        wizard.click("Run it all", "How it was found")
        wizard.expect("always give the same result for the same input")
        expect(wizard.box.get_by_role("button", name="Keep the dataset")).to_be_hidden()
        wizard.click("Yes", FIXED)
        expect(wizard.box.get_by_role("button", name="Yes")).to_be_hidden()
        assert not tab.errors


@pytest.mark.slow
def test_a_small_batch_job_by_keyboard_alone(lab):
    nbformat.write(notebook(LOAD, JOB.format(width=8, batch=2), WIZARD), lab.folder / "small.ipynb")
    with lab.open("small.ipynb", height=2400) as tab:
        wizard, keyboard = Wizard(tab, 2), tab.page.keyboard
        wizard.box.get_by_label("Model").focus()
        for key in ("Tab", "Tab"):
            keyboard.press(key)
        answers = [
            "How fast",
            "Measure a baseline",
            "Baseline: Batches too small",
            "Is it the data?",
        ]
        for words in [*answers, "Does it compile again", "Which layer", "Try the XLA"]:
            expect(wizard.button(re.compile("Next|Run this test"))).to_be_focused()
            keyboard.press("Space")
            wizard.expect(words)
        wizard.button("Run this test")
        for key in ("Tab", "Tab"):
            keyboard.press(key)
        for words in ("Try several steps", "Is it the hardware?", "Before and after"):
            expect(wizard.button("Skip")).to_be_focused()
            keyboard.press("Space")
            wizard.expect(words)
        wizard.button("Run it all")
        for key in ("Shift+Tab", "Enter"):
            keyboard.press(key)
        wizard.expect(FIXED)
        wizard.expect(re.compile(r"Batches too small.*\+.*\.batch\(\d\d+", re.S))
        assert not tab.errors


@pytest.mark.slow
@in_both_themes
def test_a_healthy_job(lab, scheme):
    nbformat.write(
        notebook(LOAD, JOB.format(width=1024, batch=512), WIZARD), lab.folder / "well.ipynb"
    )
    with lab.open("well.ipynb", height=2400, scheme=scheme) as tab:
        wizard = Wizard(tab, 2)
        wizard.click("Run it all", "How it was found")
        for words in ("Healthy: the model is the limit", "Does it compile", "Is it the hardware?"):
            wizard.expect(words)
        wizard.expect("Which layer is slow? None is out of the ordinary")
        expect(wizard.box).not_to_contain_text(FIXED)
        expect(wizard.box).not_to_contain_text("Try a cache")
        wizard.expect_legible(scheme)


@pytest.mark.slow
def test_an_error_a_double_click_and_an_interrupt(lab):
    broken = "broken = train_ds.map(lambda x, y: (x[:, :3], y))"
    nbformat.write(notebook(LOAD, BUILD, broken, WIZARD), lab.folder / "rough.ipynb")
    with lab.open("rough.ipynb", height=2400) as tab:
        wizard = Wizard(tab, 3)
        wizard.click("Run it all", "That did not work")
        wizard.expect("does not train on this dataset")
        wizard.expect("run it again, skip it, or go back")
        wizard.click("Back", "How fast should it be?")
        wizard.click("Back", "Which training is slow?")
        wizard.box.get_by_label("Data").select_option(label="train_ds")
        wizard.button("Next").dblclick()
        wizard.expect("How fast should it be?")
        wizard.click("Skip", "Measure a baseline")
        weights = wizard.value("model.get_weights()")
        wizard.button("Run this test").dblclick()
        wizard.expect("Baseline: Waiting for input")
        assert wizard.value("model.get_weights()") == weights
        wizard.expect("Is it the data?")

        wizard.click("Run it all", re.compile(r"read-vs-decode: at most \d+ s left"))
        tab.command("notebook:interrupt-kernel")
        wizard.expect("Your model is as it was, and the earlier results are kept.")
        wizard.expect("Input is the limit")
        assert wizard.value("model.get_weights()") == weights
        wizard.click("Skip", "Try prefetching")
        assert not tab.errors


@pytest.mark.slow
def test_notebook_7_shows_the_panel_and_the_built_in_example(lab):
    pytest.importorskip("notebook", minversion="7")
    nbformat.write(notebook(LOAD, WIZARD, BUILD, TRAIN_ON), lab.folder / "seven.ipynb")
    with lab.open("seven.ipynb", height=2400, app="notebooks") as tab:
        wizard = Wizard(tab, 1)
        wizard.expect("so you can try a slow example")
        panel = tab.cell(3).locator(".uplift-nb-live")
        expect(tab.cell(3)).to_contain_text("Waiting for input")
        expect(panel.locator(".bqplot.figure").first).to_be_attached()
        tab.command("notebook:interrupt-kernel")
        expect(tab.cell(3)).to_contain_text("Fix:")
        wizard.click("Run it all", FIXED)
        wizard.expect("A pause simulates its slow storage")
        wizard.expect("read_picture")
        wizard.click("Copy the example", "Copied")
        # Notebook 7.7 has an error of its own as it loads its settings.
        assert all("reading 'schema'" in error for error in tab.errors)
