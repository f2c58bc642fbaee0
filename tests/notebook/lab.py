"""Drives a real JupyterLab in a real Chromium."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time

import nbformat
from playwright.sync_api import sync_playwright
from system import program

PATIENCE_S = 120
PANEL = "window.jupyterapp.shell.currentWidget"

_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},  # follows the browser's colour scheme
    "notebook-extension/tracker": {"windowingMode": "none"},  # or cells off screen are not there
}
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def notebook(*cells):
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    book.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return book


@contextlib.contextmanager
def jupyter_lab(folder):
    chromium = program("chromium", "chromium-browser", "google-chrome", package="chromium")
    with _server(folder) as (address, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)
        yield Lab(browser, folder, address, token)
        browser.close()


@contextlib.contextmanager
def _server(folder):
    home, token = folder / ".jupyter", secrets.token_hex()
    files = {
        f"JUPYTERLAB_SETTINGS/@jupyterlab/{k}.jupyterlab-settings": v for k, v in _SETTINGS.items()
    }
    files["JUPYTER_CONFIG/labconfig/page_config.json"] = {"exposeAppInBrowser": True}
    for name, values in files.items():
        path = home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = ["JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME"]
    places += ["JUPYTERLAB_SETTINGS", "JUPYTERLAB_WORKSPACES"]
    environment = {f"{place}_DIR": str(home / place) for place in places}
    environment |= {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(home / "ipython")}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--LabApp.extension_manager=readonly"]  # or it asks a package index for a list
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=os.environ | environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + PATIENCE_S
        while not list((home / "JUPYTER_RUNTIME").glob("jpserver-*-open.html")):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        info = next((home / "JUPYTER_RUNTIME").glob("jpserver-*.json"))
        yield json.loads(info.read_text())["url"], token
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):  # JupyterLab 3 can hang on its way out
            server.wait(15)
        server.kill()
        server.wait()


class Lab:
    def __init__(self, browser, folder, address, token):
        self.folder = folder
        self._browser = browser
        self._address = address
        self._token = token

    @contextlib.contextmanager
    def open(
        self,
        name,
        *,
        width=1100,
        height=1000,
        scheme="light",
        kernel=True,
        app="lab/tree",
        without=None,
    ):
        """`app` is "notebooks" for Notebook 7, which the same server serves.

        `without` names an extension whose JavaScript is not to load.
        """
        page = self._browser.new_page(
            viewport={"width": width, "height": height}, color_scheme=scheme
        )
        page.set_default_timeout(PATIENCE_S * 1000)
        if without:
            page.route(f"**/extensions/{without}/**", lambda route: route.abort())
        tab = Tab(page)
        page.goto(f"{self._address}{app}/{name}?reset&token={self._token}")
        page.wait_for_function(
            f"window.jupyterapp && {PANEL}?.context?.path == {name!r} && {PANEL}.context.isReady"
        )
        if kernel:
            state = f"{PANEL}.sessionContext.session?.kernel"
            page.wait_for_function(f"{state}?.connectionStatus == 'connected'")
            page.evaluate(f"{state}.info")
        page.evaluate("window.jupyterapp.shell.collapseLeft()")
        try:
            yield tab
        finally:
            page.evaluate(f"{PANEL}.sessionContext.shutdown()")
            page.close()


class Tab:
    def __init__(self, page):
        self.page = page
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))

    def command(self, name):
        """Starts a JupyterLab command, and does not wait for it."""
        self.page.evaluate(f"void window.jupyterapp.commands.execute({name!r})")

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def save(self):
        self.page.evaluate(f"{PANEL}.context.save()")
