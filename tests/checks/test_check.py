import copy
import inspect
import json
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from nvflare.apis.fl_exception import UnsafeComponentError
from nvflare.app_common.widgets.component_path_authorizer import ComponentPathAuthorizer
from nvflare.fuel.utils.class_utils import get_component_init_parameters
from nvflare.fuel.utils.config import ConfigFormat
from nvflare.fuel.utils.config_factory import ConfigFactory

import nvflare_tensor_stream
from nvflare_tensor_stream.checks import check_job
from nvflare_tensor_stream.checks.classes import OUR_CLASSES
from nvflare_tensor_stream.checks.streaming import ARGUMENTS
from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.options import OPTION_NAMES

JOBS = Path(__file__).parents[2] / "jobs"
FEDAVG = "nvflare.app_common.workflows.fedavg.FedAvg"
QUANTISER = {"path": "nvflare.app_opt.pt.quantization.quantizer.ModelQuantizer"}


def ours(name, **args):
    return {"id": name, "path": f"nvflare_tensor_stream.{name}", "args": args}


def parts(**args):
    return [ours("TensorSender", **args), ours("TensorReceiver"), ours("ContextCleaner")]


def server(components=None, **more):
    listed = parts() if components is None else components
    return {"format_version": 2, "workflows": [{"id": "w", "path": FEDAVG}], "components": listed, **more}


def client(components=None, **more):
    executors = [{"tasks": ["train"], "executor": {"path": "trainer.Trainer"}}]
    listed = parts() if components is None else components
    return {"format_version": 2, "executors": executors, "components": listed, **more}


def chain(*filters, task="train"):
    return [{"tasks": [task], "filters": list(filters)}]


def write_app(folder, **configs):
    (folder / "config").mkdir(parents=True)
    (folder / "custom").mkdir()
    (folder / "custom" / "trainer.py").write_text("raise SystemExit('the check imported the job')")
    for side, config in configs.items():
        (folder / "config" / f"config_fed_{side}.json").write_text(json.dumps(config, indent=2))


def write_job(folder, on_server=None, on_client=None):
    write_app(folder / "app", server=on_server or server(), client=on_client or client())
    (folder / "meta.json").write_text('{"name": "job", "deploy_map": {"app": ["@ALL"]}}')
    return folder


def only(findings):
    assert len(findings) == 1, "\n".join(map(str, findings))
    return findings[0]


@pytest.mark.parametrize("job", sorted(path.name for path in JOBS.iterdir() if path.is_dir() and path.name[0] != "_"))
def test_bundled_jobs_are_clean(job):
    assert [finding for finding in check_job(JOBS / job) if finding.severity != "note"] == []


def test_resume_needs_fedavg_and_an_absolute_folder_on_the_server(tmp_path):
    cyclic = [{"id": "w", "path": "nvflare.app_common.workflows.cyclic_ctl.CyclicController"}]
    assert check_job(write_job(tmp_path / "good", server(parts(resume="/data/run")))) == []
    for name, configs, problem in [
        ("cyclic", [server(parts(resume="/data/run"), workflows=cyclic)], "the workflow CyclicController"),
        ("relative", [server(parts(resume="run"))], "resume must be the absolute path"),
        ("client", [None, client(parts(resume="/data/run"))], "where it does nothing"),
    ]:
        assert problem in only(check_job(write_job(tmp_path / name, *configs))).problem


def test_the_command_imports_neither_torch_nor_the_job(tmp_path):
    code = "import sys; from nvflare_tensor_stream.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", code, "check", write_job(tmp_path)], text=True)
    assert out.splitlines() == [f"{tmp_path}: nothing found", "0 False"]


def test_errors_exit_1_and_warnings_0(tmp_path, capsys):
    assert main(["check", str(write_job(tmp_path / "a", server(parts(codex="raw"))))]) == 1
    assert (
        "config_fed_server.json: error: TensorSender has no option 'codex'\n  fix: write 'codec'"
        in capsys.readouterr().out
    )
    assert main(["check", str(write_job(tmp_path / "b", server([]), client([])))]) == 0
    assert "0 errors, 1 warning" in capsys.readouterr().out
    for wrong in (tmp_path, tmp_path / "missing", tmp_path / "a" / "meta.json"):
        assert main(["check", str(wrong)]) == 1
        error = capsys.readouterr().err
        assert error.count("\n") == 1 and "expected" in error


@pytest.mark.parametrize("name", OUR_CLASSES)
def test_the_table_of_arguments_matches_the_classes(name):
    parameters = inspect.signature(getattr(nvflare_tensor_stream, name)).parameters.values()
    accepted = {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    if name == "QuorumFedAvg":
        accepted = set(get_component_init_parameters(nvflare_tensor_stream.QuorumFedAvg())) - {"self", "args", "kwargs"}
    elif any(each.kind == each.VAR_KEYWORD for each in parameters):
        accepted |= set(OPTION_NAMES)
    assert set(ARGUMENTS[name]) == accepted


MX = parts(codec="mxfp4")
STOCK_STREAMER = {"id": "old", "path": "nvflare.app_opt.tensor_stream.client.TensorClientStreamer"}
# The server's config, the client's, the side at fault, and words of the one error.
FAULTS = {
    "quorum too large": (server(workflows=[ours("QuorumFedAvg", min_responses=4)]), client(), "server", "only 3 sites"),
    "misspelt quorum": (
        server(workflows=[ours("QuorumFedAvg", min_response=2)]),
        client(),
        "server",
        "'min_responses'",
    ),
    "quoted deadline": (server(workflows=[ours("QuorumFedAvg", round_timeout="9")]), client(), "server", "of seconds"),
    "stock quorum": (
        server(workflows=[{"path": FEDAVG, "args": {"min_responses": 2}}]),
        client(),
        "server",
        "QuorumFedAvg",
    ),
    "one side only": (server(), client([]), "client", "TensorClientStreamer"),
    "no receiver": (server(parts()[::2]), client(), "server", "has no TensorReceiver"),
    "disabled": (server(), client([*parts()[1:], {**parts()[0], "disabled": True}]), "client", "has no TensorSender"),
    "no cleaner": (server(), client(parts()[:2]), "client", "has no ContextCleaner"),
    "quoted number": (server([ours("TensorServerStreamer", tensor_send_timeout="9")]), client(), "server", "a number"),
    "codecs differ": (server(MX), client(), "client", "codec is 'lossless' here, but 'mxfp4'"),
    "bits differ": (server(parts(codec="compact", bits=2)), client(parts(codec="compact")), "client", "bits is unset"),
    "bits with mxfp4": (
        server(MX),
        client(parts(codec="mxfp4", bits=2)),
        "client",
        "applies only to the codec compact",
    ),
    "tasks differ": (server(), client(parts(tasks=["train"])), "client", "tasks is ['train'] here"),
    "set twice": (server([*MX[::2], ours("TensorReceiver", codec="zstd")]), client(MX), "server", "set it once"),
    "misspelt option": (server(MX), client(parts(Codec="mxfp4")), "client", "write 'codec'"),
    "misspelt codec": (server(parts(codec="mxfp5")), client(MX), "server", "mxint8"),
    "bad value": (server(parts(timeout="60")), client(), "server", "timeout must be"),
    "option beside args": (server([{**parts()[0], "window": 2}, *parts()[1:]]), client(), "server", 'into "args"'),
    "undefined variable": (server(parts(codec="{kodec}")), client(MX), "server", "{kodec}, which is not defined"),
    "circular variable": (server(a="x{b}", b="y{a}"), client(), "server", "variables cannot be filled in"),
    "undefined template": (server([*parts(), "{@x:a=1}"]), client(), "server", "@x is not defined"),
    "stock streamer": (server(), client([*parts(), STOCK_STREAMER]), "client", "NVFlare's own streamer"),
    "quantiser": (server(MX), client(MX, task_result_filters=chain(QUANTISER)), "client", "both quantise"),
    "filter as component": (server([*parts(), ours("MXUnpackFilter")]), client(), "server", "no filter runs"),
    "misspelt class": (server([*parts(), ours("DiskAgregator")]), client(), "server", ".DiskAggregator"),
    "by name": (server([*parts(), {"id": "a", "name": "DiskAggregator"}]), client(), "server", 'write "path"'),
    "misspelt package": (
        server([*parts(), {"id": "a", "path": "nvflare_tensorstream.DiskAggregator"}]),
        client(),
        "server",
        "nvflare_tensor_stream.DiskAggregator",
    ),
    "misspelt module": (server(workflows=[{"path": "nvflare.fedavg.FedAvg"}]), client(), "server", "no module"),
    "nested": (
        server(workflows=[{"path": FEDAVG, "args": {"aggregator": ours("DiskAggregator", foldr="x")}}]),
        client(),
        "server",
        "write 'folder'",
    ),
    "no checkpoint": (server([*parts(), ours("SafetensorsPersistor", checkpoint="m.pt")]), client(), "server", "m.pt"),
    "same id": (server([*parts(), {**ours("DiskAggregator"), "id": "w"}]), client(), "server", "used 2 times"),
    "no version": (server(), client(format_version=None), "client", "format_version"),
    "not objects": (server([*parts(), "text"]), client(), "server", "not a list of objects"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_one_error_in_the_right_file(tmp_path, fault):
    on_server, on_client, side, words = FAULTS[fault]
    finding = only(check_job(write_job(tmp_path, on_server, on_client)))
    assert finding.is_error and finding.file.name == f"config_fed_{side}.json" and words in str(finding)


LONG_PATH = {"id": "s", "class_path": "nvflare_tensor_stream.flare.streaming.streamers.TensorClientStreamer"}
SOUND = {
    "bundles": (server([ours("TensorServerStreamer", format="pytorch", tensor_send_timeout=60)]), client([LONG_PATH])),
    "variables": (server(parts(codec="{c}"), c="mx{f}", f="fp4"), client(parts(codec="MXFP4", folder="{WORKSPACE}"))),
    "environment": (server(parts(codec="{$CODEC}", folder="/scratch/{SITE_NAME}")), client(MX)),
    "template": (server(["{@part:c=mxfp4}", *MX[1:]], **{"@part": ours("TensorSender", codec="{c}")}), client(MX)),
    "local options": (server(parts(timeout=5, tasks=["a", "b"])), client(parts(window=8, tasks=["b", "a"]))),
    "quantiser alone": (server(), client(task_result_filters=chain(QUANTISER))),
    "quantiser elsewhere": (server(MX), client(MX, task_result_filters=chain(QUANTISER, task="submit_model"))),
    "stock class by name": (server(workflows=[{"name": "ScatterAndGather"}]), client()),
}


@pytest.mark.parametrize("case", SOUND)
def test_sound_jobs_have_no_findings(tmp_path, case):
    assert check_job(write_job(tmp_path, *SOUND[case])) == []


def test_streaming_one_way_is_only_a_warning(tmp_path):
    findings = check_job(write_job(tmp_path, server(parts()[::2]), client(parts()[1:])))
    assert [(each.severity, "one direction" in each.problem) for each in findings] == [("warning", True)] * 2


def test_a_checkpoint_in_the_job_or_on_the_server(tmp_path):
    for number, checkpoint in enumerate(["m.pt", "/models/m.pt", "{WORKSPACE}/m.pt"]):
        job = write_job(tmp_path / str(number), server([*parts(), ours("SafetensorsPersistor", checkpoint=checkpoint)]))
        (job / "app" / "config" / "m.pt").touch()
        assert check_job(job) == []


def test_each_deployed_app_is_compared_with_the_server(tmp_path):
    write_app(tmp_path / "hub", server=server(MX))
    for name, components in {"good": MX, "bad": parts(), "unused": []}.items():
        write_app(tmp_path / name, client=client(components))
    meta = tmp_path / "meta.conf"
    meta.write_text('deploy_map { hub = [server], good = [{sites = ["site-1"]}], bad = ["site-2"] }')
    assert only(check_job(tmp_path)).file == tmp_path / "bad" / "config" / "config_fed_client.json"
    meta.write_text('deploy_map { hub = [server], god = ["site-1"] }')
    assert only(check_job(tmp_path)).fix == "write 'good'"
    meta.write_text('deploy_map { hub = ["@ALL"] }')
    assert only(check_job(tmp_path)).file == tmp_path / "hub" / "config" / "config_fed_client.json"
    meta.write_text('deploy_map { good = ["site-1"] }')
    assert any("Missing server site" in finding.problem for finding in check_job(tmp_path))


def test_the_allow_list_warning_names_what_a_site_would_refuse(tmp_path):
    nested = {"path": FEDAVG, "args": {"aggregator": ours("DiskAggregator")}}
    write_app(tmp_path / "hub", server=server(workflows=[nested]))
    write_app(tmp_path / "site", client=client())
    (tmp_path / "meta.json").write_text('{"deploy_map": {"hub": ["server"], "site": ["site-1"]}}')
    (tmp_path / "hub" / "custom" / "trainer.py").unlink()
    (tmp_path / "hub" / "custom").rmdir()
    finding = only(check_job(tmp_path))
    assert finding.severity == "warning" and "class_allow_list" in finding.fix
    for spec in (nested, nested["args"]["aggregator"], *parts()):
        try:
            ComponentPathAuthorizer().authorize_component_config(spec)
            assert spec["path"] not in finding.problem
        except UnsafeComponentError:
            assert spec["path"] in finding.problem


HOCON = """format_version = 2
# a comment, with an é
base.codec = mxfp4
workflows = [{ id = w, path = "nvflare.app_common.workflows.fedavg.FedAvg" }]
components = [{ id = s, path = "nvflare_tensor_stream.TensorServerStreamer", args { codec = ${base.codec} } }]
"""
JSON = json.dumps(server(MX, note="é"), indent=2, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("extension", "text"), [("json", JSON), ("conf", HOCON)], ids=["json", "conf"])
def test_a_file_is_checked_if_nvflare_can_read_it_and_its_encoding_is_blamed_if_not(
    tmp_path, extension, text, encoding
):
    folder = write_job(tmp_path) / "app" / "config"
    (folder / "config_fed_server.json").unlink()
    file = folder / f"config_fed_server.{extension}"
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    try:
        nvflare_reads_it = "format_version" in ConfigFactory.load_config(str(file)).to_dict()
    except Exception:
        nvflare_reads_it = False
    finding = only(check_job(tmp_path))
    assert "but 'mxfp4'" in finding.problem if nvflare_reads_it else (finding.file == file and "UTF-8" in finding.fix)


def test_no_include_at_any_depth_fetches_a_url_or_imports_a_package(tmp_path, monkeypatch):
    folder = write_job(tmp_path, on_client=client(MX)) / "app" / "config"
    (folder / "config_fed_server.json").unlink()
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.conf"
        (folder / "more.inc").write_text(f'include url("{url}")\ninclude "{url}"\ninclude package("planted.a:b")')
        (folder / "config_fed_server.conf").write_text(f'include "more.inc"\n{HOCON}')
        assert only(check_job(tmp_path)).severity == "note"
        assert not select.select([listener], [], [], 0)[0]


def test_yaml_without_omegaconf_says_what_to_install(tmp_path, monkeypatch):
    file = write_job(tmp_path) / "app/config/config_fed_server.json"
    file.rename(file.with_suffix(".yml"))
    monkeypatch.delitem(ConfigFactory._fmt2Loader, ConfigFormat.OMEGACONF)
    assert "pip install omegaconf" in only(check_job(tmp_path)).fix


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_yaml(tmp_path, encoding):
    folder = write_job(tmp_path) / "app" / "config"
    (folder / "config_fed_server.json").unlink()
    text = yaml.safe_dump(server(parts(codec="${base.codec}", timeout="${wait}"), base={"codec": "zstd"})) + "wait: 1e3"
    (folder / "config_fed_server.yml").write_text(text, encoding)
    assert "but 'zstd'" in only(check_job(tmp_path)).problem


def test_comments_letter_case_and_a_second_format(tmp_path):
    file = write_job(tmp_path, on_client=client(MX)) / "app" / "config" / "config_fed_server.json"
    file.write_text("// ours\n" + JSON[:-2] + ",\n}")
    assert "comments and trailing commas" in only(check_job(tmp_path)).fix
    file.write_text(JSON[:-2])
    assert "not valid JSON" in only(check_job(tmp_path)).problem
    file.write_text(JSON)
    file.with_suffix(".conf").write_text(HOCON)
    assert only(check_job(tmp_path)).file == file.with_suffix(".conf")
    file.with_suffix(".conf").unlink()
    file.rename(file.with_suffix(".JSON"))
    assert only(check_job(tmp_path)).fix == "rename it to config_fed_server.json"


def test_a_recipe_is_read_but_not_run(tmp_path):
    (tmp_path / "job.py").write_text("raise SystemExit\nenable_streaming(recipe, 'mxfp5', window=args.n, timout=9)")
    codec, option, note = check_job(tmp_path)
    assert "mxfp5" in codec.problem and "Did you mean 'timeout'" in option.problem and "export" in note.fix


def places(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(item, (*path, key))


def test_a_value_of_the_wrong_type_anywhere_gives_findings_not_a_crash(tmp_path):
    config = client(
        [ours("TensorClientStreamer", codec="mxfp4", tasks=["train"])], task_result_filters=chain(QUANTISER)
    )
    write_job(tmp_path)
    documents = {"app/config/config_fed_client.json": config, "meta.json": {"deploy_map": {"app": ["@ALL"]}}}
    for name, document in documents.items():
        for *parents, key in places(document):
            for wrong in (None, 3, "", "{x}", [[]], {"a": {}}):
                holder = changed = copy.deepcopy(document)
                for parent in parents:
                    holder = holder[parent]
                holder[key] = wrong
                (tmp_path / name).write_text(json.dumps(changed))
                assert check_job(tmp_path), changed
