"""The extension in a real kernel, seen through the messages that a front end gets."""

import subprocess
import sys

import ipykernel
import nbformat
import pytest
from cells import BUILD, LOAD, TRAIN, TRAIN_ON
from jupyter_client.manager import start_new_kernel
from lab import PATIENCE_S, notebook

WIDGET = "application/vnd.jupyter.widget-view+json"


class Result:
    """What a front end shows of one cell."""

    def __init__(self):
        self.messages, self.displays, self.text, self.error = [], {}, "", None
        # From the reply. IPython shows no `error` for an interrupt that landed between two lines.
        self.raised = None

    def add(self, message):
        kind, content = message["msg_type"], message["content"]
        self.messages.append(message)
        if kind == "clear_output":
            self.displays = {}
        elif kind == "stream":
            self.text += content["text"]
        elif kind == "error":
            self.error = content["ename"]
        elif kind.endswith("display_data"):
            key = content.get("transient", {}).get("display_id", len(self.messages))
            if kind == "display_data" or key in self.displays:
                self.displays[key] = content["data"]

    @property
    def is_blank(self):
        return all(data == {"text/plain": ""} for data in self.displays.values())

    def of_kind(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    @property
    def verdict(self):
        (shown,) = (data for data in self.displays.values() if "text/html" in data)
        assert set(shown) == {"text/html", "text/plain"}
        return " ".join(shown["text/plain"].split())


class Kernel:
    def __init__(self, *arguments):
        options = {"startup_timeout": PATIENCE_S, "extra_arguments": list(arguments)}
        self.manager, self.client = start_new_kernel(**options)

    def run(self, code, interrupt_at=None):
        result = Result()

        def notice(message):
            nonlocal interrupt_at
            result.add(message)
            if interrupt_at and interrupt_at in str(message["content"]):
                interrupt_at = None
                self.manager.interrupt_kernel()

        options = {"output_hook": notice, "timeout": PATIENCE_S, "stop_on_error": False}
        result.raised = self.client.execute_interactive(code, **options)["content"].get("ename")
        assert "turned off" not in result.text
        return result

    def click(self, shown, label):
        """Presses a button that `shown` has made, and adds what follows to its outputs."""
        opened = shown.of_kind("comm_open")
        [button] = [m for m in opened if m["data"]["state"].get("description") == label]
        content = {"method": "custom", "content": {"event": "click"}}
        request = self.client.session.msg(
            "comm_msg", {"comm_id": button["comm_id"], "data": content}
        )
        self.client.shell_channel.send(request)
        while True:
            shown.add(message := self.client.get_iopub_msg(timeout=PATIENCE_S))
            is_answer = message["parent_header"].get("msg_id") == request["header"]["msg_id"]
            if is_answer and message["content"].get("execution_state") == "idle":
                return

    def value(self, expression):
        return self.run(f"print({expression})").text.strip()


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    try:
        kernel.run(LOAD)
        kernel.first_imports = kernel.value("sorted(__import__('sys').modules)")
        kernel.first_report = kernel.run("%uplift report")
        kernel.run(BUILD)
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


def test_loading_imports_nothing_heavy(kernel):
    assert "'uplift_nb'" in kernel.first_imports
    for name in ("tensorflow", "keras", "pandas", "bqplot"):
        assert f"'{name}'" not in kernel.first_imports


def test_panel_streams_and_the_verdict_takes_its_place(kernel):
    result = kernel.run(TRAIN)
    headline, charts = (shown["data"] for shown in result.of_kind("display_data"))
    assert "Measuring" in headline["text/html"] and WIDGET not in headline
    assert WIDGET in charts
    assert "cell 4 line 4: time.sleep(0.005)" in result.verdict
    assert "`map(augment)`, in `fetch_photo`, cell 4 line 3" in result.verdict
    assert "20/20" in result.text


def test_widgets_last_only_until_the_next_verdict(kernel):
    first, second = kernel.run(TRAIN), kernel.run(TRAIN)
    opened = {m["comm_id"] for m in first.of_kind("comm_open")}
    closed = {m["comm_id"] for each in (first, second) for m in each.of_kind("comm_close")}
    assert opened and opened <= closed
    for message in second.messages:
        if message["msg_type"] == "update_display_data":
            first.add(message)
    assert WIDGET not in str(first.displays)


def test_a_fit_that_fails_at_once_shows_nothing_and_leaves_the_last_run(kernel):
    kernel.run(TRAIN)
    failed = kernel.run(
        "def refuse(row): raise ValueError\n"
        "broken = train_ds.map(lambda x, y: (tf.ensure_shape(\n"
        "    tf.numpy_function(refuse, [x], tf.float32), x.shape), y))\n"
        "model.fit(broken)"
    )
    assert failed.raised and failed.displays and failed.is_blank
    assert "fetch_photo" in kernel.run("%uplift report").verdict
    job = "__import__('uplift_nb._api.process').__dict__['_api'].process.session.last_job"
    assert kernel.value(f"{job}.data is train_ds") == "True"


@pytest.mark.slow
def test_the_button_runs_the_experiment_and_the_verdict_takes_its_answer(kernel):
    result = kernel.run(TRAIN)
    kernel.click(result, "Run the experiment")
    assert "Input is the limit" in str(result.of_kind("comm_msg")[-3:])
    assert "Confirmed by the" in result.verdict


def test_cell_that_does_not_train_shows_nothing(kernel):
    result = kernel.run("for x, y in train_ds.take(12): model(x)\nmodel.evaluate(train_ds)")
    assert not result.displays and not result.of_kind("comm_open")


@pytest.mark.slow
def test_several_fits_give_one_output(kernel):
    assert "of 2" in kernel.run(f"{TRAIN}\n{TRAIN}").verdict


@pytest.mark.parametrize("count", [6, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_search_loop_gives_one_output_and_leaks_nothing(kernel, count):
    result = kernel.run(
        "import gc, threading, weakref\n"
        "tried, threads = [], threading.active_count()\n"
        f"for width in range({count}):\n"
        "    trial = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1 + width % 4)])\n"
        "    trial.compile('sgd', 'mse')\n"
        "    trial.fit(np.ones((400, 2)), np.ones((400, 1)), verbose=0, batch_size=16)\n"
        "    tried.append(weakref.ref(trial))\n"
        "del trial"
    )
    assert f"of {count}" in result.verdict
    assert result.verdict.count("Fix:") <= 3
    assert len(str(result.displays)) < 200_000
    assert len(result.of_kind("comm_open")) < 200
    kernel.run("keras.backend.clear_session(); gc.collect()")
    assert kernel.value("sum(bool(model()) for model in tried)") == "0"
    assert "uplift" not in kernel.value("threading.enumerate()")
    assert kernel.value("threading.active_count() <= threads") == "True"


def test_save_compare_and_report_on_files(kernel, tmp_path):
    path = tmp_path / "my run.uplift"
    kernel.run(TRAIN)
    assert f"Saved to {path}" in kernel.run(f"%uplift save '{path}'").text
    assert "add --overwrite" in kernel.run(f"%uplift save '{path}'").text
    kernel.run("import uplift_nb; kept = uplift_nb.current()")
    [shown] = kernel.run(f"%uplift compare kept '{path}'").of_kind("execute_result")
    assert "my run.uplift against kept" in shown["data"]["text/html"]
    assert (
        "cell 4 line 3"
        in kernel.run(f"%uplift report '{path}' --html {tmp_path}/r#1.html # why").verdict
    )
    assert "fetch_photo" in (tmp_path / "r#1.html").read_text()
    assert "Cannot read" in kernel.run("%uplift compare kept absent").text


def test_custom_loop(kernel):
    result = kernel.run("for x, y in train_ds.repeat(2): model.train_on_batch(x, y)")
    assert "fetch_photo" in result.verdict


@pytest.mark.slow
def test_an_experiment_confirms_the_verdict_and_tune_writes_code_that_runs(kernel):
    assert "%uplift experiment synthetic-input" in kernel.run(TRAIN).verdict
    result = kernel.run("%uplift experiment synthetic-input")
    assert "s left" in str(result.messages)
    assert "Input is the limit" in result.of_kind("execute_result")[0]["data"]["text/html"]
    assert not result.of_kind("comm_open")
    assert "Confirmed by the" in kernel.run("%uplift report").verdict

    kernel.run("tuning = %uplift tune --budget 30")
    assert "from_tensor_slices(rows)" in kernel.value("tuning.code")
    assert ".map(augment" in kernel.value("tuning.code")
    assert kernel.run("exec(tuning.code, dict(globals()))").error is None


def test_an_interrupted_experiment_gives_the_model_back(kernel):
    kernel.run(TRAIN)
    before = kernel.value("model.get_weights(), model.optimizer.iterations.numpy()")
    result = kernel.run("%uplift experiment prefetch", interrupt_at="round ")
    assert result.raised == "KeyboardInterrupt", result.text
    assert kernel.value("model.get_weights(), model.optimizer.iterations.numpy()") == before


def test_interrupt_leaves_the_report_so_far(kernel):
    result = kernel.run(TRAIN_ON, interrupt_at="Waiting for input")
    assert result.raised == "KeyboardInterrupt"
    assert "fetch_photo" in result.verdict
    assert "cut short by KeyboardInterrupt" in result.verdict


CLEARING = """\
import ipywidgets
from IPython.display import clear_output
inner = ipywidgets.Output()
def plot(*_):
    {}
callback = keras.callbacks.LambdaCallback(on_epoch_end=plot)
history = model.fit(train_ds.take(8), epochs=3, callbacks=[callback], verbose=0)
"""


@pytest.mark.parametrize(
    "plot",
    [
        "clear_output(wait=True); display('loss')",
        pytest.param("clear_output(); print('loss')", marks=pytest.mark.slow),
        pytest.param("clear_output(wait=True); print('loss')", marks=pytest.mark.slow),
    ],
)
def test_the_panel_comes_back_first_when_a_callback_clears_the_output(kernel, plot):
    result = kernel.run(CLEARING.format(plot))
    kinds = ("clear_output", "display_data", "stream")
    shown = [message for message in result.messages if message["msg_type"] in kinds]
    after = [shown[n + 1] for n, each in enumerate(shown) if each["msg_type"] == "clear_output"]
    assert len(after) == 3 and all("live, provisional" in str(each) for each in after)
    assert "fetch_photo" in result.verdict
    assert (
        kernel.value("{'publish', 'clear_output'} & {*vars(get_ipython().display_pub)}") == "set()"
    )


@pytest.mark.slow
def test_clearing_an_output_widget_does_not_double_the_panel(kernel):
    result = kernel.run(CLEARING.format("inner.clear_output()"))
    assert len(result.of_kind("display_data")) == 2


@pytest.mark.slow
def test_time_magic(kernel):
    assert "fetch_photo" in kernel.run(f"%%time\n{TRAIN}").verdict


def test_show_and_report(kernel):
    kernel.run(TRAIN)
    assert kernel.run("%uplift show").verdict.startswith("Recording 40 steps in 1 run.")
    assert "Waiting for input" in kernel.run("%uplift report").verdict
    assert "No training has been recorded yet" in kernel.first_report.text


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("", "%uplift experiment synthetic-input"),
        ("help", "%uplift save slow.uplift"),
        ("--help", "usage"),
        ("help tune", "--budget"),
        ("show '", "quotation"),
    ],
)
def test_the_magic_explains_itself(kernel, line, answer):
    result = kernel.run(f"%uplift {line}")
    assert answer in result.text
    assert result.error is None


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("reprot", "Did you mean `report`?"),
        ("Wizard", "Did you mean `wizard`?"),
        ("report --hmtl a.html", "Did you mean `--html`?"),
        ("on --target median=1", "Did you mean `median_s`?"),
        ("fly", "`%uplift --help` lists them"),
    ],
)
def test_a_typo_gets_one_line(kernel, line, answer):
    [said] = kernel.run(f"%uplift {line}").text.splitlines()
    assert answer in said


@pytest.mark.slow
def test_loading_again_is_harmless(kernel):
    for again in (LOAD, "%reload_ext uplift_nb", "%uplift on"):
        kernel.run(again)
    assert "39 steps after warm-up" in kernel.run(TRAIN).verdict


@pytest.mark.parametrize(
    ("off", "on"),
    [
        ("%uplift off", "%uplift on"),
        pytest.param("%unload_ext uplift_nb", LOAD, marks=pytest.mark.slow),
    ],
)
def test_off_leaves_no_patch_or_thread_and_on_sees_older_datasets(kernel, off, on):
    patched = "'uplift' in keras.Model.fit.__closure__[0].cell_contents.__code__.co_filename"
    assert kernel.value(patched) == "True"
    kernel.run(f"import sys, threading\n{off}")
    assert kernel.value(patched) == "False"
    left = "threading.enumerate(), sys.meta_path, get_ipython().events.callbacks"
    assert "uplift" not in kernel.value(left)
    assert not kernel.run(f"{BUILD}\n{TRAIN}").displays
    assert "`map(augment)`, in `fetch_photo`" in kernel.run(f"{on}\n{TRAIN}").verdict
    kernel.run(BUILD)


def test_on_colab_the_training_thread_paints(kernel):
    """Colab's own module cannot be installed, so this one only notes that it was called."""
    kernel.run(
        "import sys, threading, types\n"
        "output = types.SimpleNamespace(enable_custom_widget_manager=lambda: print('enabled'))\n"
        "sys.modules['google.colab'] = types.SimpleNamespace(output=output)\n"
        "from uplift_nb._frontends.live import LiveView\n"
        "frame, painters = LiveView._frame, []\n"
        "LiveView._frame = lambda v: (painters.append(threading.current_thread().name), frame(v))"
    )
    try:
        result = kernel.run("history = model.fit(train_ds, epochs=2)")
    finally:
        kernel.run("del sys.modules['google.colab']; LiveView._frame = frame")
    assert "enabled" in result.text
    assert kernel.value("set(painters)") == "{'MainThread'}"
    assert "live, provisional" in str(result.of_kind("update_display_data"))


@pytest.mark.slow
def test_nbconvert_keeps_the_verdict_and_its_charts(tmp_path):
    nbformat.write(notebook(LOAD, BUILD, TRAIN), tmp_path / "run.ipynb")
    command = [sys.executable, "-m", "nbconvert", "--execute", "--to=html", "run.ipynb"]
    subprocess.run(command, cwd=tmp_path, check=True)
    page = (tmp_path / "run.html").read_text()
    assert "Waiting for input" in page
    assert "cell 2 line 3" in page
    assert page.count('<img alt="') >= 2
    assert f'<script type="{WIDGET}"' not in page


MARKED = "import time, uplift_nb\nfor _ in range(20):\n    with uplift_nb.step(): time.sleep(.01)"


def test_loaded_as_the_kernel_starts_it_judges_every_cell():
    kernel = Kernel("--ext=uplift_nb")
    try:
        for _ in range(2):
            assert "19 steps after warm-up" in kernel.run(MARKED).verdict
        assert "uplift-" not in kernel.value("__import__('threading').enumerate()")
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


def test_a_script_that_ipython_runs_gets_its_verdict(tmp_path):
    script = tmp_path / "train.ipy"
    script.write_text(f"{LOAD}\n{MARKED}")
    command = [sys.executable, "-m", "IPython", "--ipython-dir", tmp_path, script]
    assert "19 steps after warm-up" in subprocess.check_output(command, text=True)


SUBSHELL_WORK = """\
import threading, time
from uplift_nb._api import front_end

def work():
    with front_end.without_other_cells():
        order.append(threading.current_thread().name)
        try:
            print("borrowed", flush=True)
            time.sleep(seconds)
        except KeyboardInterrupt:
            order.append("stopped")
        order.append("returned")
"""


@pytest.mark.skipif(ipykernel.version_info < (7,), reason="subshells came with ipykernel 7")
def test_no_cell_runs_beside_a_borrowed_model_on_any_subshell(kernel):
    client = kernel.client
    client.control_channel.send(client.session.msg("create_subshell_request", {}))
    subshell = client.get_control_msg(timeout=PATIENCE_S)["content"]["subshell_id"]

    def send(code, to=None):
        request = client.session.msg("execute_request", {"code": code, "silent": False})
        request["header"]["subshell_id"] = to
        client.shell_channel.send(request)

    def wait_until_borrowed():
        while "borrowed" not in client.get_iopub_msg(timeout=PATIENCE_S)["content"].get("text", ""):
            pass

    kernel.run(SUBSHELL_WORK + "order, seconds = [], 1")
    send("work()")
    wait_until_borrowed()
    send("order.append('cell')", subshell)
    for _ in range(2):
        client.get_shell_msg(timeout=PATIENCE_S)
    assert kernel.value("order") == "['MainThread', 'returned', 'cell']"

    # A click's handler on a subshell is, like this, a thread that runs no cell.
    click = "threading.Thread(target=front_end.run_on_main_thread, args=[work]).start()"
    send(f"order, seconds = [], 60; {click}")
    wait_until_borrowed()
    send("order.append('cell')")
    kernel.manager.interrupt_kernel()
    for _ in range(2):
        client.get_shell_msg(timeout=PATIENCE_S)
    assert kernel.value("order") == "['MainThread', 'stopped', 'returned', 'cell']"


def test_only_a_long_prediction_gets_a_panel_and_a_verdict(kernel):
    assert not kernel.run("_ = model.predict(train_ds.take(2), verbose=0)").displays
    result = kernel.run("_ = model.predict(train_ds.repeat(3), verbose=0)")
    assert "Waiting for input" in result.verdict
    assert "update_display_data" in [message["msg_type"] for message in result.messages]


def test_a_console_that_drops_updates_gets_the_verdict_as_a_new_output(kernel):
    kernel.run("import sys; sys.modules['spyder_kernels'] = sys")
    try:
        result = kernel.run(TRAIN)
    finally:
        kernel.run("del sys.modules['spyder_kernels']")
    new = [m["content"]["data"] for m in result.messages if m["msg_type"] == "display_data"]
    assert len(new) == 1 and "Waiting for input" in new[0]["text/plain"]
