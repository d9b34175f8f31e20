"""What a job accepts from its sites, what it keeps of that, and what stops it."""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

from nvflare_tensor_stream import DiskAggregator
from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.fold.mean import Mean
from nvflare_tensor_stream.scratch.folder import Folder

from ..ends import Federation, assert_same
from ..flare.fedavg import Crash
from ..test_stored_formats import FIXTURES
from .jobs import EITHER, adding, result_of, run


@pytest.fixture
def start(tmp_path):
    def start(weights):
        save_file(dict(weights), tmp_path / "start.safetensors")
        return tmp_path / "start.safetensors"

    return start


def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))


def tied_net():
    model = torch.nn.ModuleDict({"embedding": torch.nn.Embedding(3, 2), "head": torch.nn.Linear(2, 3, bias=False)})
    model.head.weight = torch.nn.init.zeros_(model.embedding.weight)
    return model


@EITHER
@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: f"module.{name}", "'module.a.weight', 'module.a.x' are not .* site's names have the prefix 'mod"),
        (lambda name: name[2:], "the result lacks 'a.weight', 'a.x'. The server's names have the prefix 'a.'"),
        (lambda name: name.replace("a.", "b."), "'b.weight', 'b.x' are not in the global model, and the result lacks"),
        (
            lambda name: name.replace("a.w", "b.w"),
            "'b.weight' is not in .* lacks 'a.weight'. Start from the state_dict",
        ),
    ],
)
def test_other_names_stop_the_job_and_leave_the_last_whole_round(tmp_path, start, disk, rename, message):
    def train(params, site, round):
        return {rename(k) if (site, round) == (2, 1) else k: v + 1 for k, v in params.items()}

    job = run(tmp_path, start({"a.weight": torch.zeros(2), "a.x": torch.ones(2)}), train, disk, num_rounds=3)
    assert re.match(f"rejected the result of site-2: .*{message}", job.panics[0])
    assert (job.rounds, len(job.panics)) == ([0, 1], 1)
    saved = load_file(job.app / "FL_global_model.safetensors")
    assert_same(saved, {"a.weight": torch.ones(2), "a.x": torch.full((2,), 2.0)})


@EITHER
def test_what_is_excluded_or_repeats_a_tied_tensor_may_have_any_name(tmp_path, start, disk):
    def train(params, *_):
        return {"w": params["w"] + 1, "head.weight": params["w"] + 1, "own.weight": torch.ones(5)}

    job = run(tmp_path, start({"w": torch.zeros(2)}), train, disk, exclude_vars="^own")
    assert result_of(job)["w"].tolist() == [2, 2]


@EITHER
@pytest.mark.parametrize("kind", ["FULL", "DIFF"])
@pytest.mark.parametrize("save", [save_model, lambda model, path: torch.save(model.state_dict(), path)])
def test_ties_survive_partial_updates_and_a_new_job(tmp_path, disk, kind, save):
    model = tied_net()
    save(model, tmp_path / "start")

    def train(params, *_):
        model.load_state_dict(params)
        return {name: (tensor.detach() if kind == "FULL" else 0 * tensor.detach()) + 1 for name, tensor in trained}

    trained = list(model.named_parameters())
    first = run(tmp_path, tmp_path / "start", train, disk, num_rounds=3, kind=kind)
    second = run(tmp_path, first.app / "FL_global_model.safetensors", train, disk, kind=kind)
    for job, value in ((first, 3.0), (second, 5.0)):
        assert_same(result_of(job), dict.fromkeys(("embedding.weight", "head.weight"), torch.full((3, 2), value)))


@EITHER
def test_names_that_the_sites_train_apart_are_no_longer_tied(tmp_path, disk):
    def train(params, site, round):
        params = {"embedding.weight": params["embedding.weight"] + 1}
        return params if round else {**params, "head.weight": torch.full((3, 2), 7.0)}

    save_model(tied_net(), tmp_path / "start")
    first = run(tmp_path, tmp_path / "start", train, disk, num_rounds=3)
    second = run(tmp_path, first.app / "FL_global_model.safetensors", lambda p, *_: train(p, 1, 1), disk)
    assert [tensor.unique().tolist() for tensor in result_of(second).values()] == [[5], [7]]


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["mxfp4", "compact"])
@pytest.mark.parametrize("returned", ["one name", "one tensor", "copies"])
def test_tied_names_stay_bit_identical_with_a_lossy_codec(tmp_path, codec, returned):
    torch.manual_seed(0)
    federation, model = Federation(tmp_path, codec=codec), dict.fromkeys("ab", torch.randn(300, 200))
    for round in range(4):
        mean, notes = Mean(model, Folder(tmp_path / "sums"), [["a", "b"]]), {}
        for weight, site in enumerate("ab", 1):
            task = federation.fetch(site, model, audience="ab", packed=True, notes=notes, round=round)
            trained = task.model["a"] + 0.01 * torch.randn(300, 200)
            other = {"one name": {}, "one tensor": {"b": trained.view_as(trained)}, "copies": {"b": trained.clone()}}
            mean.add(mean.check(task.submit({"a": trained, **other[returned]}), bool, False, 0.3 * weight))
        before, model = model, mean.result(Output(None))
        assert torch.equal(model["a"], model["b"]) and not torch.equal(model["a"], before["a"])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("optimizer", [None, "sgd"])
def test_steps_too_small_for_the_models_dtype_add_up_even_across_a_crash(tmp_path, start, dtype, optimizer):
    torch.manual_seed(0)
    first = {"w": (0.2 + 0.01 * torch.randn(200_000)).to(dtype), "pruned": torch.full((9,), 0.2).to(dtype)}

    def train(params, site, round):
        if round == crash_in:
            raise Crash
        params = {name: tensor.float() + (1e-4 if round != 7 else 0) for name, tensor in params.items()}
        return {**params, "pruned": params["pruned"] * (round < 15)}

    for crash_in in (11, None):  # noqa: B007
        aggregator = DiskAggregator(optimizer=optimizer, parameters=optimizer and ["*"])
        job = run(tmp_path, start(first), train, aggregator, num_rounds=21, resume=tmp_path / "run")
    exact, got = first["w"].double() + 20e-4, result_of(job)
    assert got["w"].dtype == dtype and not got["pruned"].any()
    # Half a unit in the last place, and fp32's rounding in each round.
    torch.testing.assert_close(got["w"].double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=2e-6)
    assert (got["w"].double() - first["w"]).mean() == pytest.approx(20e-4, rel=0.05)


def test_a_remainder_does_no_harm_to_a_much_smaller_weight(tmp_path, start):
    def train(params, site, round):
        return {"w": torch.full((4,), 1000.3 if round == 0 else 0.25)}

    assert result_of(run(tmp_path, start({"w": torch.ones(4).bfloat16()}), train))["w"].tolist() == pytest.approx(
        [0.25] * 4, rel=2**-7
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("observers_saved", [True, False])
def test_a_quantisation_aware_model_ends_as_with_stock_fedavg(tmp_path, start, observers_saved):
    model = net().train()
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
    prepared = torch.ao.quantization.prepare_qat(model)
    first = prepared.state_dict()
    assert any(t.isinf().any() for t in first.values()) and any(not t.numel() for t in first.values())

    def train(params, site, round):
        own = copy.deepcopy(prepared)
        own.load_state_dict(params, strict=False)
        own(torch.randn(4, 2, generator=torch.Generator().manual_seed(site + 9 * round)))
        return own.state_dict()

    checkpoint = start(first if observers_saved else net().state_dict())
    ours, stock = (result_of(run(tmp_path, checkpoint, train, disk, num_rounds=1)) for disk in (True, False))
    assert ours.keys() == first.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == first[name].dtype
        expected = stock[name] if tensor.is_floating_point() else stock[name].round().to(tensor.dtype)
        torch.testing.assert_close(tensor, expected)
    assert result_of(run(tmp_path, checkpoint, train, DiskAggregator(optimizer="adam"), 3)).keys() == first.keys()


def test_a_placeholder_takes_the_mean_of_the_sites_that_filled_it(tmp_path, start):
    least = torch.finfo(torch.float32).min
    first = {"some": torch.tensor([torch.inf, -torch.inf, least, 1, torch.nan]), "empty": torch.empty(0)}

    def train(params, site, round):
        some = torch.tensor([4 if site == 2 else torch.inf, -torch.inf, least, 1 + 3 * site, 3 * site])
        return {"some": some, "empty": torch.full((2,), 5.0) if site == filler else params["empty"]}

    for filler in (1, 2):  # noqa: B007
        got = result_of(run(tmp_path, start(first), train, num_rounds=1))
        assert_same(got, {"empty": torch.full((2,), 5.0), "some": torch.tensor([4, -torch.inf, least, 6, 5])})
    spoilt = run(tmp_path, start(first), lambda p, site, _: {"some": p["some"].flip(0) if site == 1 else p["some"]})
    assert "site-1: 'some' has a value that is not finite" in spoilt.rejections[0]


@EITHER
@pytest.mark.parametrize("absent", ["num_batches_tracked", "running"])
def test_buffers_that_the_checkpoint_lacks_join_the_model(tmp_path, start, disk, absent):
    def train(params, site, round):
        model = net()
        model.load_state_dict(params, strict=False)
        model(torch.full((4, 2), float(site)))
        return model.state_dict()

    whole = result_of(run(tmp_path, start(net().state_dict()), train, disk))
    lacking = start({name: tensor for name, tensor in net().state_dict().items() if absent not in name})
    torch.testing.assert_close(result_of(run(tmp_path, lacking, train, disk)), whole)
    assert whole["1.num_batches_tracked"] == 2


def test_a_plain_number_is_averaged(tmp_path, start):
    job = run(tmp_path, start({"t": torch.tensor(0.0)}), lambda params, site, _: {"t": 3.0 * site}, num_rounds=1)
    assert result_of(job)["t"] == 5


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no fp4")
def test_fp4_may_stay_but_not_change(tmp_path, start):
    packed = torch.arange(8, dtype=torch.uint8).reshape(2, 4)

    def train(params, site, round):
        return {"w": params["w"] + 1, "packed": (packed + round * (site - 1)).view(torch.float4_e2m1fn_x2)}

    job = run(tmp_path, start({"w": torch.zeros(1), "packed": packed.view(torch.float4_e2m1fn_x2)}), train)
    assert job.rejections == [
        "rejected the result of site-2: 'packed' has changed, and fp4 values cannot be averaged; train it in a wider "
        "dtype"
    ]
    assert torch.equal(load_file(job.app / "FL_global_model.safetensors")["packed"].view(torch.uint8), packed)


def test_the_checkpoint_of_the_first_release_starts_a_job(tmp_path):
    got = result_of(run(tmp_path, FIXTURES / "checkpoint-1.safetensors", adding(1)))
    assert_same(got["tied"], torch.arange(12.0).reshape(3, 4) + 2)


@EITHER
@pytest.mark.parametrize(
    ("shape", "sent"), [((1,), (1, 1)), ((4, 4), (4,)), ((), (3,)), ((1, 1), (1,)), ((2, 3), (1, 3))]
)
@pytest.mark.parametrize("site", [1, 2])
def test_a_result_of_another_shape_is_rejected_by_name_and_reaches_no_model(tmp_path, start, disk, shape, sent, site):
    def train(params, number, round):
        return {"scale": torch.full(sent, 100.5) if (number, round) == (site, 1) else params["scale"] + 0.5}

    job = run(tmp_path, start({"scale": torch.ones(shape)}), train, disk)
    assert f"rejected the result of site-{site}: 'scale' has shape {sent}, not {shape}" in (
        job.rejections if disk else job.panics
    )
    # DiskAggregator goes on without that result. The stock one has added it, so the round is lost.
    assert_same(load_file(job.app / "FL_global_model.safetensors"), {"scale": torch.full(shape, 2.0 if disk else 1.5)})


@EITHER
def test_sites_must_fill_a_placeholder_alike(tmp_path, start, disk):
    job = run(
        tmp_path, start({"p": torch.empty(0)}), lambda _, site, __: {"p": torch.ones([(4, 4), (4,)][site - 1])}, disk, 1
    )
    assert (job.rejections or job.panics) == ["rejected the result of site-2: 'p' has shape (4,), not (4, 4)"]


@pytest.mark.parametrize("whole", [True, False], ids=["with the rest", "alone"])
def test_the_stock_aggregator_merges_a_head_that_the_checkpoint_lacks(tmp_path, start, whole):
    def train(params, site, round):
        head = {"head.weight": torch.full((5, 2), 3.0 * site), "head.bias": torch.full((5,), 3.0 * site)}
        return {"body.weight": params["body.weight"] + 1, **head} if whole else head

    got = result_of(run(tmp_path, start({"body.weight": torch.zeros(2, 2)}), train, disk=False))
    assert {name: tensor.unique().item() for name, tensor in got.items()} == {
        **{"body.weight": 2 * whole, "head.bias": 5, "head.weight": 5}
    }


@EITHER
@pytest.mark.parametrize("fused", ["model.experts.gate_up_proj", "model.experts.weight"])
def test_tensors_that_a_site_has_in_another_form_stop_the_job(tmp_path, start, disk, fused):
    first = {name: torch.zeros(2, 2) for name in ("model.norm.weight", "model.experts.0.w", "model.experts.1.w")}
    job = run(
        tmp_path, start(first), lambda *_: {"model.norm.weight": torch.ones(2, 2), fused: torch.ones(2, 2, 2)}, disk
    )
    assert f"{fused!r} is not in the global model, and the result lacks 'model.experts.0.w'" in job.panics[0]


@EITHER
@pytest.mark.parametrize("prefix", ["model.", "_orig_mod.module."])
def test_a_trainer_that_adds_a_prefix_is_told_to_drop_it(tmp_path, start, disk, prefix):
    job = run(tmp_path, start(net().state_dict()), lambda p, *_: {prefix + k: v for k, v in p.items()}, disk)
    assert f"have the prefix {prefix!r}. Drop it in the trainer: leave out server_key_prefix" in job.panics[0]
    assert "model_class" not in job.panics[0]
