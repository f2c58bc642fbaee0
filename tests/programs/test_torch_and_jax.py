"""PyTorch and JAX programs give the same results with the kit, however their workers start.

Each runs in a process of its own, since a spawned worker imports the main module again.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import uplift_nb

SCRIPTS = Path(__file__).parent / "torch_and_jax"


class Program(NamedTuple):
    needs: str
    framework: str
    steps: int
    validation_steps: int = 0
    start_methods: tuple[str, ...] = ("fork", "spawn")


PROGRAMS = {
    "quickstart": Program("torch", "PyTorch", 200, 20),
    "augmentation": Program("torch", "PyTorch", 120),
    "sentence_stream": Program("torch", "PyTorch", 128),
    "accumulation": Program("torch", "PyTorch", 270, 1),
    "adversarial": Program("torch", "PyTorch", 120, 6),
    "lightning_autoencoder": Program("lightning", "PyTorch", 120, 10),
    "trainer_classifier": Program("accelerate", "PyTorch", 100, 10),
    "keras_on_torch": Program("torch", "PyTorch", 100, 10),
    "jax_from_loader": Program("torch", "JAX", 160, 2),
    # These start no process.
    "optax_generator": Program("optax", "JAX", 200, 10, ("spawn",)),
    "nnx_grain": Program("grain", "JAX", 120, 10, ("spawn",)),
}


def run(name, start_method, folder, *watcher):
    """Returns the program's results, and what it wrote to stderr."""
    folder.mkdir()
    process = subprocess.run(
        [sys.executable, *watcher, SCRIPTS / f"{name}.py", start_method],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
        stderr=subprocess.PIPE,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return pickle.loads((folder / "results.pickle").read_bytes()), process.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start_method"),
    [(name, method) for name, program in PROGRAMS.items() for method in program.start_methods],
)
def test_results_are_identical_and_every_step_is_recorded(name, start_method, tmp_path):
    program, saved = PROGRAMS[name], tmp_path / "saved.uplift"
    pytest.importorskip(program.needs)
    alone, _ = run(name, start_method, tmp_path / "alone")
    watcher = "-m", "uplift_nb", "run", "--save", saved
    watched, errors = run(name, start_method, tmp_path / "watched", *watcher)
    assert len(alone["weights"]) > 1
    assert [key for key in alone if watched[key] != alone[key]] == []
    assert "turned off" not in errors
    runs = uplift_nb.load(saved)._runs
    assert [(run.framework, run.step_count, run.validation_steps) for run in runs] == [
        (program.framework, program.steps, program.validation_steps)
    ]
