"""The allow-list builder and the template, through NVFlare's own provisioner."""

import json
from pathlib import Path

import pytest
import yaml
from nvflare.app_common.default_component_policy import DEFAULT_CLASS_ALLOW_LIST
from nvflare.lighter.prov_utils import prepare_builders
from nvflare.lighter.provision import prepare_project
from nvflare.lighter.provisioner import Provisioner
from nvflare.lighter.spec import Builder

import nvflare_tensor_stream
from nvflare_tensor_stream import AllowListBuilder, TensorStreamError
from nvflare_tensor_stream.cli.staging.bundled import TEMPLATE
from nvflare_tensor_stream.flare.building.provision import ALLOWED_CLASSES


class Edit(Builder):
    def __init__(self, change):
        self.change = change

    def build(self, project, ctx):
        for client in project.get_clients():
            path = Path(ctx.get_local_dir(client), "resources.json.default")
            resources = json.loads(path.read_text())
            self.change(resources)
            path.write_text(json.dumps(resources))


def provision(folder, arrange):
    """`arrange` replaces the template's StaticFileBuilder and AllowListBuilder. Returns each site's list."""
    config = yaml.safe_load(TEMPLATE.read_text())
    workspace, static_files, ours, *_ = prepare_builders(config)
    Provisioner(str(folder), [workspace, *arrange(static_files, ours)]).provision(prepare_project(config))
    files = folder.glob("*/prod_00/*/local/resources.json.default")
    return {path.parent.parent.name: json.loads(path.read_text()).get("class_allow_list") for path in files}


def test_template_gives_every_site_our_classes_once_after_nvflares(tmp_path):
    lists = provision(tmp_path, lambda static_files, ours: [static_files, ours, ours])
    assert lists.pop("admin@example.com") is None
    assert set(lists) == {"localhost", "site-1", "site-2"}
    for listed in lists.values():
        assert listed[:-2] == [*DEFAULT_CLASS_ALLOW_LIST, *ALLOWED_CLASSES]
        assert [path.rpartition(".")[2] for path in listed[-2:]] == ["ClientAPIExecutor", "PTFileModelPersistor"]


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (lambda resources: resources.update(class_allow_list=["clinic."]), ["clinic."]),
        (lambda resources: resources.pop("class_allow_list"), DEFAULT_CLASS_ALLOW_LIST),
    ],
)
def test_sites_own_or_implied_list_is_kept(tmp_path, change, kept):
    lists = provision(tmp_path, lambda static_files, _: [static_files, Edit(change), AllowListBuilder("a.B")])
    assert lists["site-1"] == [*kept, *ALLOWED_CLASSES, "a.B"]


def test_wrong_order_of_builders_is_named(tmp_path, capsys):
    assert provision(tmp_path, lambda static_files, ours: [ours, static_files]) == {}
    assert "put AllowListBuilder after StaticFileBuilder" in "".join(capsys.readouterr())


@pytest.mark.parametrize("extra", [["Trainer"], ["a.b c"], ["*"], [3], {"a.B": 1}])
def test_entry_that_a_site_would_refuse_or_that_allows_everything(extra):
    with pytest.raises(TensorStreamError, match="extra"):
        AllowListBuilder(extra)


def test_every_public_component_is_listed_under_the_path_that_export_writes():
    from nvflare.apis.fl_component import FLComponent

    public = [getattr(nvflare_tensor_stream, name) for name in nvflare_tensor_stream.__all__]
    components = [each for each in public if isinstance(each, type) and issubclass(each, FLComponent)]
    assert sorted(f"{each.__module__}.{each.__name__}" for each in components) == sorted(ALLOWED_CLASSES)
