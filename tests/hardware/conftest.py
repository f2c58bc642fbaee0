import sys

import amd_driver
import nvidia_driver
import pynvml
import pytest

from uplift_nb._samplers import counters

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return nvidia_driver.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def load_driver(monkeypatch):
    """Puts a library under pynvml, in place of the one that it would look for."""

    def load(path):
        driver = nvidia_driver.Driver(path)
        monkeypatch.setattr(pynvml, "nvmlLib", driver.library)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        return driver

    return load


@pytest.fixture
def nvidia(load_driver, nvml_library):
    return load_driver(nvml_library)


@pytest.fixture
def no_nvidia(nvidia):
    nvidia.set(nvidia_driver.DRIVER, error=9)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty tree in place of the kernel's files."""
    monkeypatch.setattr(counters, "ROOT", tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def amd_library(tmp_path_factory):
    return amd_driver.build(tmp_path_factory.mktemp("rocm"))


@pytest.fixture
def amd(amd_library, no_nvidia, root, monkeypatch):
    monkeypatch.setenv("ROCM_HOME", str(amd_library.parents[1]))
    library = amd_driver.Library(amd_library)
    yield library
    library.close()
