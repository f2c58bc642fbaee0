"""Which lines of a loop make its batch."""

import linecache
import re
from textwrap import dedent

import pytest

from uplift_nb._recorder.loop_flow import find_side_lines, is_elementwise, is_invariant, read_flow


def flow_of(tmp_path, text):
    """The step is at the line that ends in `# step`."""
    path, lines = tmp_path / "loop.py", dedent(text).splitlines()
    path.write_text("\n".join(lines))
    linecache.clearcache()
    [line] = [number for number, each in enumerate(lines, 1) if each.endswith("# step")]
    flow = read_flow(str(path), compile("", str(path), "exec"), line)
    marked = {number for number, each in enumerate(lines, 1) if each.endswith("# input")}
    assert flow.lines == marked
    return flow


def test_names_are_followed_back_from_the_step(tmp_path):
    text = """
        params = init()
        for rows in order:  # input
            pictures = []  # input
            for row in rows:  # input
                pictures.append(read(row))  # input
            save(params)
            params = prune(params)
            x = stack(  # input
                pictures  # input
            )  # input
            params = step(params, x)  # step
            x = plot(x)
    """
    flow_of(tmp_path, text)


def test_a_backward_pass_belongs_to_the_update_after_it(tmp_path):
    text = """
        while True:
            log()
            x = load()  # input
            loss = model(x)  # input
            loss.backward()
            optimizer.step()  # step
    """
    flow_of(tmp_path, text)


@pytest.mark.parametrize(
    ("statement", "preparing"),
    [
        ("losses.append(float(step(state, load(n))))", {"load"}),
        ("history.append(describe(step(state, x[rows])))", {"step", "__getitem__"}),
        ("step(state, load(images, labels, n))", {"load"}),
        ("step(*load(images, labels))", {"load"}),
        ("step(load(images, labels))", {"load"}),
        ("plot(2 * float(step(state, x)))", set()),
    ],
)
def test_only_the_steps_own_arguments_are_input(tmp_path, statement, preparing):
    assert flow_of(tmp_path, f"{statement}  # step").preparing == preparing


@pytest.mark.parametrize(
    "text",
    [
        """
        for x, y in loader:
            out = model(x)
            right = count(out, y)  # aside
            writer.add_scalar("right", right, step)  # aside
            loss = criterion(out, y)
            loss.backward()  # step
            post(loss)  # aside
            for weight in model.parameters():
                weight.grad += noise()
            optimizer.step()
            plot(loss)
        """,
        """
        parts, state = {}, start()
        for x in sequence:
            if is_hard(state):
                parts.update(last=score(state))
            state = cell(state, x)
        for i in range(10):  # aside
            show(state[i])  # aside
        first = penalty(state)
        others = {}
        add_style(others, state)
        parts.update(others)
        first.backward()
        sum(parts.values()).backward()  # step
        """,
        """
        def training_step(self, batch):
            out = self.net(batch)
            auc = score(out)  # aside
            self.accuracy(out)  # aside
            return self.criterion(out)
        """,
        """
        self.run()
        self.add_up()
        self.loss.backward()  # step
        """,
    ],
)
def test_lines_that_the_loss_does_not_need(tmp_path, text):
    path, lines = tmp_path / "loop.py", dedent(text).strip().splitlines()
    path.write_text("\n".join(lines))
    linecache.clearcache()
    step, aside = ({n for n, x in enumerate(lines, 1) if x.endswith(m)} for m in ("step", "aside"))
    code = compile(path.read_text(), str(path), "exec")
    code = code if step else code.co_consts[0]
    names = re.compile(r"backward|grad|\.step$")
    assert find_side_lines(str(path), code, min(step, default=None), names) == aside


def lines_where(tmp_path, text, holds):
    """Holds the lines that end in `# yes` against those of which `holds` is true."""
    path, lines = tmp_path / "lines.py", dedent(text).splitlines()
    path.write_text("\n".join(lines))
    linecache.clearcache()
    found = [each for number, each in enumerate(lines, 1) if holds(str(path), number)]
    return found, [each for each in lines if each.endswith("# yes")]


def test_a_line_that_does_the_same_for_every_example(tmp_path):
    text = """
        class Rows:
            def __getitem__(self, index):
                name = sorted(os.listdir(self.folder))[index]  # yes
                with ZipFile(self.path) as archive:  # yes
                    raw = archive.read(name)
                picture = decode(raw)
                noise = np.random.normal(size=3)
                line = self.file.readline()
                row = self.table[index]
                return self.transform(picture) + noise, len(self.table)
    """
    found, marked = lines_where(tmp_path, text, lambda f, n: is_invariant(f, "Rows.__getitem__", n))
    assert found == marked


def test_a_line_that_goes_through_single_elements(tmp_path):
    text = """
        def forward(self, x, edges):
            for i in range(8):
                x = x[edges] + x[i]
                for j, name in enumerate(names):
                    mask[i, j] = float(j <= i)  # yes
                    if gold[i][j] > 0:  # yes
                        x = x + self.fuse[i][j](x)
                    heads[i][j] = q[i][j] @ k[i][j]
                    tiles[i : i + 8, j] += x
    """
    code = compile("", "", "exec")
    found, marked = lines_where(tmp_path, text, lambda f, n: is_elementwise(f, code, n))
    assert found == marked
