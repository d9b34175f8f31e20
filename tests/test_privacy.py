"""Holds docs/privacy.md to all that a site sends, so that no field can be added without being named there."""

import ast
import dataclasses
import re
import typing
from pathlib import Path

import msgspec
import pytest
import torch
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor

import nvflare_tensor_stream
from nvflare_tensor_stream import client
from nvflare_tensor_stream.flare.messages import envelope
from nvflare_tensor_stream.flare.messages.payload import split
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.site_settings import _RULES
from nvflare_tensor_stream.wire import calls, records
from nvflare_tensor_stream.wire.description import Findings
from nvflare_tensor_stream.wire.greeting import Greeting
from nvflare_tensor_stream.wire.handover import HandoverFigures

from .flare.streamed_rounds import Rounds
from .models.jobs import Job

PACKAGE = Path(nvflare_tensor_stream.__file__).parent
PAGE = (PACKAGE.parent / "docs/privacy.md").read_text()
ROWS = {found[1]: set(re.findall(r"`(\w+)`", found[2])) for found in re.finditer(r"^\| `(\w+)` \|(.*)", PAGE, re.M)}

# Each public property that a site sets, and the fields within it.
PROPERTIES = {
    "KEY": set(Greeting.of(Options(), ["sender"], None, 1 << 20).fields),
    "DESCRIBED_KEY": set(),
    "MODEL_KEY": set(Findings.__struct_fields__),
    "HANDOVER": set(HandoverFigures.__struct_fields__),
    "FAILURE_KEY": set(),
    "LASTING_KEY": set(),
}
# The other places that put something into one of NVFlare's messages, or send one. None is a new way out of a site.
OTHER_WAYS = {
    ("flare/messages/cell.py", "call"): "the calls of a transfer",
    ("flare/messages/cell.py", "notify"): "from the server",
    ("flare/monitoring/analytics.py", "set_header"): "on the server",
    ("flare/patches/pacing.py", "fire_and_forget"): "from the server",
    ("flare/patches/presence.py", "broadcast_request"): "from the server",
    ("flare/patches/streaming.py", "send_request"): "the calls of a transfer",
    ("flare/rounds/collecting.py", "add_cookie"): "from the server",
    ("flare/streaming/server_site.py", "set_header"): "from the server",
    ("flare/trainer/handover/job_side.py", "set_header"): "to the site's own trainer",
    ("flare/trainer/handover/trainer_side.py", "set_header"): "to the site's own job process, which removes it",
}
SENDING = re.compile(
    r"set_header|add_cookie|set_public_props|fire_fed_event|fire_and_forget\w*|\w+_request|call|notify"
)


def calls_in_flare():
    for file in sorted((PACKAGE / "flare").rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                yield str(file.relative_to(PACKAGE)), node


def types_within(kind):
    """Yields each type with named fields that a value of this type can hold, with those fields."""
    for argument in typing.get_args(kind):
        yield from types_within(argument)
    if isinstance(kind, type) and (
        issubclass(kind, msgspec.Struct) or hasattr(kind, "_fields") or dataclasses.is_dataclass(kind)
    ):
        fields = typing.get_type_hints(kind)
        yield kind.__name__, set(fields) - {name for name in fields if name.startswith("__")}
        for field in fields.values():
            yield from types_within(field)


MESSAGES = dict(types_within(calls.Request | calls.Call | calls.Outline | records.Entry))
MESSAGES["Manifest"] = set(split({"w": torch.zeros(1)})[0].pack())
MESSAGES["Record"] = {kind.name.lower() for kind in records.Kind}


def test_the_fields_that_a_site_sends_are_all_found():
    assert {"Finish", "Opening", "Plan", "Terms"} <= MESSAGES.keys() and "peak_bytes" in MESSAGES["Finish"]


@pytest.mark.parametrize("name", MESSAGES)
def test_each_field_of_a_message_is_named(name):
    assert MESSAGES[name] - ROWS[name] == set()


@pytest.mark.parametrize("name", PROPERTIES)
def test_each_field_of_a_property_is_named(name):
    assert PROPERTIES[name] - ROWS[getattr(envelope, name)] == set()


def test_there_is_no_other_public_property():
    def is_public(call):
        private = [*call.args[2:3], *(each.value for each in call.keywords if each.arg == "private")]
        return call.func.attr == "set_prop" and private and ast.unparse(private[0]) != "True"

    found = {(file, ast.unparse(call.args[0])) for file, call in calls_in_flare() if is_public(call)}
    assert {name for file, name in found if file != "flare/job/events.py"} == PROPERTIES.keys()  # that is the server's


def test_there_is_no_other_way_out():
    found = {(file, call.func.attr) for file, call in calls_in_flare() if SENDING.fullmatch(call.func.attr)}
    assert found == OTHER_WAYS.keys()


def test_the_client_module_adds_to_a_result_only_what_is_named(tmp_path):
    def script():
        while client.receive(model):
            client.send(model, 5, {"loss": 1.0})

    model = torch.nn.Linear(2, 2)
    (result,) = Job(tmp_path, torch.nn.Linear(2, 2), rounds=1).run(script).results
    assert result["meta"] and {name for name in result["meta"] if f"`{name}`" not in PAGE} == set()


def test_no_site_is_sent_anothers_name_or_count(tmp_path):
    def train(site, round, model):
        tasks.append(repr(job.open[site][2]))
        return {"params": model, "steps": 7654321 if site == "site-3" else 1}

    tasks, job = [], Rounds(tmp_path, {"w": torch.ones(4)}, num_rounds=2)
    job.play(train)
    assert len(tasks) == 6 and not any("7654321" in task or "'site-3'" in task for task in tasks)


def test_nor_does_the_saved_model_have_them_which_evaluation_would_send(tmp_path):
    def script():
        while client.receive(model):
            client.send(model, 7654321)

    model = torch.nn.Linear(2, 2)
    job = Job(tmp_path, PTFileModelPersistor(model=torch.nn.Linear(2, 2), allow_numpy_conversion=False)).run(script)
    (saved,) = job.root.rglob("FL_global_model.pt")
    meta = repr(torch.load(saved)["meta_props"])
    assert "nr_aggregated" in meta and "7654321" not in meta


def test_each_of_a_sites_settings_is_named():
    assert {name for name in _RULES if f"`{name}`" not in PAGE} == set()
