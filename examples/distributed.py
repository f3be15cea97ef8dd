"""One CUR of a matrix whose rows are spread over several processes.

python examples/distributed.py                  # on every host of a TPU slice
python examples/distributed.py 5555 0 & python examples/distributed.py 5555 1   # on one CPU
"""

import sys

import jax
import numpy as np

import jaxcur

if sys.argv[1:]:
    port, index = sys.argv[1:]
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=2,
        process_id=int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
else:
    jax.distributed.initialize()

# Each process makes, or would load, only its own rows.
patterns = np.random.default_rng(0).normal(size=(10, 600))
weights = np.random.default_rng(1 + jax.process_index()).normal(size=(1024, 10))
by_rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
A = jax.make_array_from_process_local_data(by_rows, (weights @ patterns).astype(np.float32))

d = jaxcur.cur(A, 10)
print(d)
print("loss", float(jaxcur.reconstruction_loss(A, d)))
