"""A FedAvg job with our persistor and either aggregator, whose sites are function calls."""

import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor

from ..flare.fedavg import Job

EITHER = pytest.mark.parametrize("disk", [False, True], ids=["stock", "disk"])


def run(tmp_path, start, train, disk=True, num_rounds=2, resume=None, losses=None, metric="loss", **arguments):
    """`train(params, site, round)` returns a result's params. Site N has the weight N."""

    def site(name, task, job):
        metrics = {metric: losses[task.current_round]} if losses else {}
        return train(task.params, int(name[-1]), task.current_round), metrics

    persistor = start if isinstance(start, SafetensorsPersistor) else SafetensorsPersistor(start)
    aggregator = DiskAggregator() if disk is True else disk or None
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    prepare = arguments.pop("prepare", lambda job: None)
    job = Job(folder, resume, persistor, site, num_rounds=num_rounds, aggregator=aggregator, **arguments)
    prepare(job)
    return job.run()


def first_model(tmp_path, start):
    """What the persistor loads, or raises."""
    persistor = start if isinstance(start, SafetensorsPersistor) else SafetensorsPersistor(start)
    job = Job(Path(tempfile.mkdtemp(dir=tmp_path)), None, persistor, None)
    return persistor.load_model(job.new_context())["weights"]


def result_of(job, name="FL_global_model.safetensors"):
    assert not job.panics and not job.rejections
    return dict(sorted(load_file(job.app / name).items()))


def adding(amount):
    return lambda params, *_: {name: tensor + amount for name, tensor in params.items()}
