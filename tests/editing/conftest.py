import gc
import sys
import types

import IPython
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


@pytest.fixture(scope="module", autouse=True)
def hides_earlier_objects():
    """Each diff looks through the heap for other datasets, and three frameworks make that slow."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def shell(monkeypatch, tmp_path):
    """A real IPython that leaves this process's `__main__` alone."""
    module = types.ModuleType("a_notebook")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    config = Config({"HistoryManager": {"enabled": False}})
    made = InteractiveShell(config=config, user_module=module, ipython_dir=str(tmp_path))
    monkeypatch.setattr(IPython, "get_ipython", lambda: made)
    yield made
    made.user_ns.clear()
