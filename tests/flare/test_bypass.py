"""What the report says of content that NVFlare carries itself."""

import pytest
import torch
from nvflare.apis.dxo import DXO, MetaKey
from nvflare.app_common.widgets.intime_model_selector import IntimeModelSelector
from nvflare.fuel.utils import fobs

from nvflare_tensor_stream.flare.messages.bypass import bypassing
from nvflare_tensor_stream.flare.messages.envelope import KEY, content_of, replace_content
from nvflare_tensor_stream.flare.messages.payload import split
from nvflare_tensor_stream.reporting import verdict
from nvflare_tensor_stream.reporting.summary import load_summary

from ..ends import moved, random_model
from ..models.jobs import Job
from .streamed_rounds import Rounds


class Cipher:
    """Stands for TenSEAL's vector, which NVFlare sends through a decomposer."""


class CipherDecomposer(fobs.Decomposer):
    def supported_type(self):
        return Cipher

    def decompose(self, target, manager=None):
        return bytes(100_000)

    def recompose(self, data, manager=None):
        return Cipher()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("value", "meta", "content"),
    [
        (Cipher(), {MetaKey.PROCESSED_ALGORITHM: "CKKS"}, "ciphertexts"),
        (bytes(100_000), {}, "values"),
        ([0.5] * 11_111, {}, "values"),
    ],
    ids=["objects", "bytes", "lists"],
)
def test_what_is_no_tensor_is_measured_beside_tensors_or_alone(value, meta, content, streamed):
    fobs.register(CipherDecomposer)
    tensors = {f"w{number}": torch.zeros(100) for number in range(2000 * streamed)}
    shareable = DXO("WEIGHTS", {"value": value, **tensors}, meta).to_shareable()
    if streamed:
        replace_content(shareable, {KEY: split(content_of(shareable))[0].pack()})
    assert bypassing(shareable) == (pytest.approx(100_000, rel=0.01), content)


def test_a_streamed_job_has_nothing_to_account_for_and_names_its_key_metrics(tmp_path):
    how = {"num_rounds": 1, "stop_cond": "loss < 0", "components": [IntimeModelSelector(key_metric="dice")]}
    job = Rounds(tmp_path, random_model(), **how)
    summary = load_summary(job.play(lambda *it: {"params": moved(it[2], 0), "metrics": {"loss": 1.0}}).folder)
    assert (summary.total.bypasses, summary.key_metrics) == ([], ["dice", "loss"])


def test_the_tensors_of_a_task_that_is_not_streamed_are_counted_both_ways(tmp_path):
    model = torch.nn.Linear(100, 100)

    def script():
        import nvflare.client as flare

        flare.init()
        while flare.is_running():
            flare.send(flare.FLModel(params=flare.receive().params))

    summary = load_summary(Job(tmp_path, model).run(script).folder)
    assert summary.total.unstreamed_bytes == pytest.approx(4 * 40_400, rel=0.02)
    assert "not among the option 'tasks'" in " ".join(verdict.findings(summary, [], None))
