"""A stock NumPy trainer that adds its site's number. It imports nothing from beside it, so `python -I` can run it.

It keeps every round's tensors, and reports what it sees. With an argument, it is killed in round 1 as it hands back
its result.
"""

import os
import signal
import sys

import numpy as np
import nvflare.client as flare


def mapped_bytes():
    with open("/proc/self/maps") as lines:
        spans = [line.split()[0].split("-") for line in lines if "tensor_stream_store" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def die_after(write):
    def dying(*arguments):
        write(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    return dying


flare.init()
number, kept = int(flare.get_site_name()[-1]), []
while flare.is_running():
    task = flare.receive()
    kept += [(array, array.copy()) for array in task.params.values()]
    seen = {"mapped": mapped_bytes(), "torch": int("torch" in sys.modules), "marked": float(task.params["mark"][0])}
    seen["changed"] = sum(not np.array_equal(*pair) for pair in kept)
    if sys.argv[1:] and task.current_round == 1:
        os.pwrite = die_after(os.pwrite)
    params = {name: array + np.float32(0.001 * number) for name, array in task.params.items()}
    flare.send(flare.FLModel(params=params, metrics=seen, meta={"NUM_STEPS_CURRENT_ROUND": 1}))
