"""site-3 sends its result of round 0 during round 3. site-2 sends that of round 3 during round 5."""

import sys
import time
from pathlib import Path

import nvflare.client as flare
from arithmetic import WEIGHTS, step

folder = Path(sys.argv[1])
# What each site waits for in a round.
WAITS = {
    ("site-1", 0): "site-3 has 0",
    ("site-3", 0): "site-1 has 3",
    ("site-1", 3): "site-2 has 3",
    ("site-2", 3): "site-1 has 5",
    ("site-1", 5): "site-2 has 5",
    ("site-2", 5): "server is done",
}
flare.init()
site = flare.get_site_name()
while flare.is_running():
    task = flare.receive()
    (folder / f"{site} has {task.current_round}").touch()
    awaited = WAITS.get((site, task.current_round))
    while awaited and not (folder / awaited).exists():
        if awaited == "server is done" and '"ended"' in next(folder.rglob("tensor_stream.jsonl")).read_text():
            break
        time.sleep(0.1)
    task.params["w"] += step(site, task.current_round)
    flare.send(flare.FLModel(params=task.params, meta={"NUM_STEPS_CURRENT_ROUND": WEIGHTS[site]}))
