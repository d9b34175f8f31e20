"""A stock trainer that, the first time that it reaches a given round, makes a file and waits for text in it."""

import sys
import time
from pathlib import Path

import nvflare.client as flare
from arithmetic import WEIGHTS, step

held_in, held = int(sys.argv[1]), Path(sys.argv[2])
flare.init()
site = flare.get_site_name()
while flare.is_running():
    task = flare.receive()
    if site == "site-2" and task.current_round == held_in and not held.exists():
        held.touch()
        while not held.read_text():
            time.sleep(0.1)
    task.params["trained"] += step(site, task.current_round)
    flare.send(flare.FLModel(params=task.params, meta={"NUM_STEPS_CURRENT_ROUND": WEIGHTS[site]}))
