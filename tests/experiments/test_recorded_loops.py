"""An experiment runs the body of the latest loop, or its suggestion shows what to pass."""

import ast
import gc
import textwrap

import pytest
from exercising import exercise
from torch_learners import bits

import uplift_nb
from uplift_nb._api import experimenting, process
from uplift_nb._core import findings
from uplift_nb._experiments import loop_source

TORCH = """
import time, torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm
from torch_learners import Slow

loader = DataLoader(Slow(64, read_s=0.002), 8, shuffle=True)
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
history = []

def learn(x, y):
    optimizer.zero_grad()
    loss = model(x).mean()
    loss.backward()
    optimizer.step()
    return loss

def read_state():
    return model.state_dict(), optimizer.state_dict(), history, torch.get_rng_state()
"""
JAX = """
import functools, time, jax, numpy as np, jax.numpy as jnp, optax

def make_batches(size):
    for _ in range(12):
        time.sleep(0.015)
        yield np.ones((size, 4), "float32"), np.ones((size, 1), "float32")

adam = optax.adam(0.1)

@functools.partial(jax.jit, donate_argnums=(0, 1))
def update(params, moments, key, x, y):
    x = x + jax.random.normal(key, x.shape)
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((x @ p["w"] - y) ** 2))(params)
    changes, moments = adam.update(grads, moments)
    return optax.apply_updates(params, changes), moments, loss

params, key = {"w": jnp.ones((4, 1))}, jax.random.key(0)
moments = adam.init(params)

def read_state():
    return [np.array(leaf) for leaf in jax.tree.leaves((params, moments, jax.random.key_data(key)))]
"""

REPLAYED = {
    "inline, with a scaler, a bar and a checkpoint": TORCH
    + """
scaler = torch.amp.GradScaler("cpu")
for epoch in range(2):
    bar = tqdm(loader, disable=True)
    for index, (x, y) in enumerate(bar):
        if index == 1000:
            break
        bar.set_description(f"epoch {epoch}")
        loss = model(x).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        history.append(loss.item())
        scaler.update()
        optimizer.zero_grad()
        if index == 3:
            torch.save(model.state_dict(), __file__ + ".pt")
""",
    "in a function": TORCH
    + """
def train(data, net, opt, device=torch.device("cpu")):
    for x, y in data:
        loss = net(x.to(device)).mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
train(loader, model, optimizer)
""",
    "a comprehension": TORCH
    + """
def train():
    return [learn(x, y).item() for x, y in loader]
train()
""",
    "accumulating gradients": TORCH
    + """
for epoch in range(3):
    for index, (x, y) in enumerate(loader):
        model(x).mean().backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
""",
    "JAX, on globals": JAX
    + """
for x, y in make_batches(8):
    key, drawn = jax.random.split(key)
    params, moments, loss = update(params, moments, drawn, x, y)
""",
    "JAX, in a function that has returned": JAX
    + """
def train(params, moments, key, size=8):
    for number, batch in enumerate(make_batches(size)):
        new = update(params, moments, jax.random.fold_in(key, number), *batch)
        params, moments, _ = new
    return params, moments
params, moments = train(params, moments, jax.random.key(1))
""",
}
QUICK = ("inline, with a scaler, a bar and a checkpoint", "JAX, in a function that has returned")

PASSED = {
    "a while loop": (
        "model=step",
        TORCH + "batches = iter(loader)\nwhile batch := next(batches, None):\n    learn(*batch)",
    ),
    "an optimizer that is gone": (
        "model=step",
        TORCH
        + """
def train():
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in loader:
        model(x).mean().backward()
        sgd.step()
train()
""",
    ),
    "a step that writes a log": (
        "model=step",
        TORCH
        + """
log = open(__file__ + ".log", "w")
for x, y in loader:
    log.write("step")
    learn(x, y)
""",
    ),
    "a large local table": (
        "model=step",
        TORCH
        + """
def train():
    table = [[0] * 100 for _ in range(100)]
    for x, y in loader:
        learn(x + table[0][0], y)
train()
""",
    ),
    "a generator": (
        "dataset=dataset",
        JAX + "batches = make_batches(8)\nfor x, y in batches:\n"
        "    params, moments, loss = update(params, moments, key, x, y)",
    ),
}


@pytest.fixture
def run_program(tmp_path):
    def run(source):
        path = tmp_path / "program.py"
        path.write_text(source)
        names = {"__name__": "program", "__file__": str(path)}
        with uplift_nb.record():
            exec(compile(source, path, "exec"), names)
        return names

    yield run
    process.session.last_job = None


@pytest.mark.parametrize(
    "case", [c if c in QUICK else pytest.param(c, marks=pytest.mark.slow) for c in REPLAYED]
)
def test_the_loop_is_run_again_and_nothing_of_it_changes(case, run_program, tmp_path):
    names = run_program(REPLAYED[case])
    before, variables = bits(names["read_state"]()), dict(names)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert findings.arguments_for("synthetic-input") == ""
    assert findings.arguments_for("xla") is None
    if case in QUICK:
        assert exercise()["baseline"].examples >= 32
    else:
        assert uplift_nb.experiment("synthetic-input").to_frame().speedup["synthetic"] > 1.5
    assert bits(names["read_state"]()) == before
    assert all(names[name] is value for name, value in variables.items())
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("case", PASSED)
def test_a_suggestion_shows_what_has_to_be_passed(case, run_program):
    arguments, source = PASSED[case]
    run_program(source)
    assert findings.arguments_for("synthetic-input") == arguments
    with pytest.raises(uplift_nb.UpliftError, match=r"[Pp]ass"):
        uplift_nb.experiment("synthetic-input")


def test_the_functions_of_a_loop_may_have_any_names(run_program):
    source = """
    step = learn
    def batches():
        yield from loader
    for x, y in batches():
        step(x, y)
    """
    run_program(TORCH + textwrap.dedent(source))
    assert exercise()["baseline"].examples >= 32


def test_the_step_that_the_loop_called_counts_as_the_recorded_one(run_program):
    source = "step = lambda batch: learn(*batch)\nfor batch in loader:\n    loss = step(batch)"
    names = run_program(TORCH + source)
    assert experimenting.choose_job(names["step"], names["loader"]).same_model
    assert not experimenting.choose_job(lambda batch: None, names["loader"]).same_model


def test_the_recorded_loop_keeps_no_model_tensor_or_loader_alive(run_program):
    source = """
    import weakref
    seen = []
    def train():
        net, data = nn.Linear(4, 1), DataLoader(Slow(64), 8)
        sgd = torch.optim.SGD(net.parameters(), 0.1)
        for x, y in data:
            loss = net(x).mean()
            loss.backward()
            sgd.step()
            seen.append(weakref.ref(loss))
            del loss
            assert not any(reference() for reference in seen)
        return weakref.ref(net), weakref.ref(data)
    references = train()
    """
    references = run_program(TORCH + textwrap.dedent(source))["references"]
    gc.collect()
    assert process.session.last_job.loop
    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
def test_tune_gives_a_diff_of_the_line_that_makes_the_loader(run_program):
    names = run_program(REPLAYED["in a function"].replace("Slow(64, ", "Slow(400, "))
    tuning = uplift_nb.tune(budget_s=20)
    assert tuning.diff, tuning
    changed = [line for line in tuning.diff.splitlines()[2:] if line[0] in "+-"]
    assert changed[0] == "-loader = DataLoader(Slow(400, read_s=0.002), 8, shuffle=True)"
    assert f"num_workers={tuning.dataset.num_workers}" in "".join(changed[1:])
    assert tuning.dataset.dataset is names["loader"].dataset


@pytest.mark.parametrize(
    ("body", "update_line", "kept"),
    [
        ("a = f(b); g(a); log(a)", 2, "a = f(b); g(a)"),
        ("new = f(p, b); log(new); best = new; p = best", 1, "new = f(p, b); best = new; p = best"),
        ("new = f(self.p, b); self.p = new; self.q = 1", 1, "new = f(self.p, b); self.p = new"),
        ("f(b, n); total += 1; n += 1", 1, "f(b, n); n += 1"),
        ("opt.step(); bar.update(); opt.zero_grad()", 1, "opt.step(); opt.zero_grad()"),
        ("if n: break; yield f(b)", 2, None),
    ],
)
def test_the_statements_that_train_are_kept(body, update_line, kept):
    text = "for b in data:\n " + body.replace("; ", "\n ")
    [loop] = loop_source.find_loops(text, update_line + 1, "<module>")
    found = loop_source.choose_statements(loop, update_line + 1)
    assert (found and "; ".join(map(ast.unparse, found))) == kept
