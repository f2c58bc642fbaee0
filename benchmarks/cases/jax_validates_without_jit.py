"""The training step is compiled, and the validation step is not."""

import _jax_parts as parts
import jax

CAUSE = "validation"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    step, training, held_out = (
        parts.jitted(0.002),
        [parts.table(256)] * 60,
        [parts.table(256)] * 300,
    )
    evaluate = jax.jit(parts.loss) if fixed else parts.loss

    def train():
        state = parts.start(30)
        for _ in range(4):
            for x, y in training:
                state, _ = step(state, x, y)
            sum(float(evaluate(state[0], x, y)) for x, y in held_out)

    return train
