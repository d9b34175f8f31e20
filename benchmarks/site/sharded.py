"""An FSDP2 trainer that only receives and sends. Each rank notes the time and the memory that the two take."""

import json
import sys
import threading
import time
from pathlib import Path

import nvflare.client as flare
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard


class Layers(torch.nn.Sequential):
    """An embedding that is an eighth of the model, and layers of 16 MiB."""

    def __init__(self, mib):
        blocks = (torch.nn.Linear(2048, 2048) for _ in range(mib * 7 // 128))
        super().__init__(torch.nn.Embedding(mib * 16, 2048), *blocks)


def anonymous_mib():
    status = Path("/proc/self/status").read_text()
    return sum(int(status.partition(label)[2].split()[0]) for label in ("RssAnon:", "RssShmem:")) / 1024


def measured(work, *arguments):
    """Returns the seconds until every rank has done the work, and this rank's largest growth in memory."""
    peaks, ended = [anonymous_mib()], threading.Event()

    def watch():
        while not ended.wait(0.01):
            peaks.append(anonymous_mib())

    (watcher := threading.Thread(target=watch)).start()
    dist.barrier()
    start = time.perf_counter()
    work(*arguments)
    dist.barrier()
    seconds = time.perf_counter() - start
    ended.set()
    watcher.join()
    return seconds, max(*peaks, anonymous_mib()) - peaks[0]


def on_first(work):
    answer = [work() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(answer)
    return answer[0]


def main(way, mib, notes):
    from nvflare_tensor_stream import client

    dist.init_process_group("gloo")
    flare.init()
    with torch.device("meta"):
        model = Layers(int(mib))
    for part in (*model, model):
        fully_shard(part)
    model.to_empty(device="cpu")
    gathered = {}

    def broadcast():
        params = dict(flare.receive().params) if dist.get_rank() == 0 else {}
        set_model_state_dict(model, params, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))

    def gather():
        gathered.update(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True)))

    for parameter in model.parameters():
        parameter.detach().zero_()  # its pages are then the process's own
    resting = anonymous_mib()
    while on_first(flare.is_running):  # it returns once the task is in the trainer's process
        figures = {"waiting_mib": anonymous_mib() - resting}
        figures["receive"] = measured(client.receive, model) if way == "ours" else measured(broadcast)
        for parameter in model.parameters():
            parameter.detach().add_(1)
        if way == "ours":
            figures["send"] = measured(lambda: client.send(model, num_examples=1))
        else:
            figures["send"] = measured(gather)
            figures["nvflare"] = measured(lambda: gathered and flare.send(flare.FLModel(params=dict(gathered))))
            gathered.clear()
        with open(notes, "a") as file:
            file.write(json.dumps({"rank": dist.get_rank(), **figures}) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
