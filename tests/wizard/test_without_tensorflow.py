"""The wizard on PyTorch jobs, in a process that cannot import TensorFlow, Keras or JAX."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

HEAD = """\
import sys, time
sys.modules.update(tensorflow=None, keras=None, jax=None)
import torch, uplift_nb
from torch.utils.data import DataLoader, Dataset
"""
JOB = """\
class Rows(Dataset):
    def __len__(self):
        return 480

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.ones(4) * index, torch.ones(1)

network = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(network.parameters(), 1e-9)

def train_step(batch):
    optimizer.zero_grad()
    (network(batch[0]) - batch[1]).square().mean().backward()
    optimizer.step()
    time.sleep(0.005)
"""


def shown_for(folder, program):
    (folder / "train.py").write_text(f"{HEAD}{program}\nuplift_nb.wizard()\n")
    done = subprocess.run([sys.executable, "train.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_recorded_loop_over_a_data_loader_ends_in_a_diff(tmp_path):
    loop = """
with uplift_nb.record():
    loader = DataLoader(Rows(), batch_size=8)
    for batch in loader:
        train_step(batch)
"""
    shown = shown_for(tmp_path, JOB + loop)
    assert "With the fix, the whole run is about" in shown, shown
    assert "+    loader = DataLoader(Rows(), batch_size=8, num_workers=" in shown, shown


def test_a_step_and_a_generator_function_end_in_the_best_that_was_measured(tmp_path):
    generator = """
def read_batches():
    for _ in range(200):
        time.sleep(0.02)
        yield torch.ones(8, 4), torch.ones(8, 1)
"""
    shown = shown_for(tmp_path, JOB + generator)
    assert "The best that was measured" in shown and "Waiting for input" in shown, shown


def test_the_example_runs_as_pasted(tmp_path):
    script = shown_for(tmp_path, "").partition("The whole example, with the fix:")[2]
    assert "num_workers=" in script
    (tmp_path / "pasted.py").write_text(script)
    subprocess.run([sys.executable, "pasted.py"], cwd=tmp_path, check=True)
