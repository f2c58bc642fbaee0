"""A step that donates its state trains on batches that are split over four devices."""

import _jax_parts as parts
import jax

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    split, whole = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["data"], []))
    step, batch = jax.jit(parts.update, donate_argnums=0), parts.table(16384)

    def train():
        state = jax.device_put(parts.start(layers=8), whole)
        for _ in range(60):
            state, loss = step(state, *jax.device_put(batch, split))
            loss.block_until_ready()

    return train
