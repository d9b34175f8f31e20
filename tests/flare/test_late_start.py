"""A site that starts in the middle of a run is refused if it would skip a set-up, or lose a filter's count."""

import json
import sys
import textwrap
from unittest import mock

import pytest
from nvflare.apis.event_type import EventType
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.shareable import Shareable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.filters import ExcludeVars, PercentilePrivacy, SVTPrivacy
from nvflare.app_common.filters.convert_weights import ConvertWeights
from nvflare.private.privacy_manager import Scope

from nvflare_tensor_stream.flare.messages.envelope import FAILURE_KEY, KEY

from .test_missing_names import Client, make, streaming  # noqa: F401


@pytest.fixture
def refusal(make, tmp_path):  # noqa: F811
    """Gives a site its first task, of round 2, and returns what it tells the server."""

    def refusal(script="", filter=None, scope=None, start_round=0, resumed=True, encoding="utf-8", earlier=(), **files):
        site = make(Client, streaming(eager=False)[:2])
        for name, text in {"custom/client.py": textwrap.dedent(script), **files}.items():
            (path := tmp_path / "Client/job/app_site-1" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding=encoding)
        site.runner.task_result_filters["train/out"] = [filter] if filter else []
        site.start()
        for round, executed in earlier:
            fl_ctx = give(site, round, start_round, resumed, scope)
            if executed:
                site.engine.fire_event(EventType.BEFORE_TASK_EXECUTION, fl_ctx)
        fl_ctx = give(site, 2, start_round, resumed, scope)
        assert bool(site.runner.task_data_filters) == bool(fl_ctx.get_prop(FAILURE_KEY))  # it stops the task
        return fl_ctx.get_prop(FAILURE_KEY)

    def give(site, round, start_round, resumed, scope):
        site.engine.fire_event(EventType.BEFORE_PULL_TASK, fl_ctx := site.context())
        task, past = Shareable(), {"start_round": start_round, "resumed": resumed, "trained": 2}
        task.set_header(KEY, {"greeting": fl_ctx.get_prop(KEY), "past": past})
        task.set_header(AppConstants.CURRENT_ROUND, round)
        props = {FLContextKey.TASK_DATA: task, FLContextKey.TASK_NAME: "train"}
        for name, value in (props | ({FLContextKey.SCOPE_OBJECT: scope} if scope else {})).items():
            fl_ctx.set_prop(name, value, private=True, sticky=name == FLContextKey.SCOPE_OBJECT)
        site.engine.fire_event(EventType.BEFORE_TASK_DATA_FILTER, fl_ctx)
        return fl_ctx

    return refusal


@pytest.mark.parametrize(
    ("line", "script"),
    [
        (1, "if task.current_round == 0:\n    model, optimizer = engine.make_private(model, optimizer)"),
        (1, "if use_dp and 0 == task.current_round: private()"),
        (1, "if not task.current_round: private()"),
        (1, "if task.current_round < 1: clip = 1.0"),
        (1, "if task.current_round == task.start_round: private()"),
        (1, "if task.current_round in (None, 0): private()"),
        (1, "if task.meta.get('current_round', 0) == 0: private()"),
        (1, "if task.current_round == 1: private()"),
        (1, "if task.current_round > 0: pass\nelse: private()"),
        (1, "optimizer = private() if task.current_round == 0 else optimizer"),
        (2, "n = task.current_round + 1\nif n == 1: private()"),
        (2, "first = task.current_round == 0\nif first: private()"),
        (2, "n, weights = shareable.get_header(AppConstants.CURRENT_ROUND), None\nif n == 0: private()"),
        (3, "FIRST = 0\nself.n = task.current_round\nif self.n == FIRST: private()"),
        (2, "def train(model, n):\n    if n == 0: private()\ntrain(model, task.current_round)"),
        (2, "def prepare(n):\n    if n > 0: return\n    private()\nprepare(n=task.current_round)"),
        (1, "if task.current_round <= 1: private()"),
        (1, "if task.current_round == args.first_round: private()"),
        (2, "n = getattr(task, 'current_round', 0)\nif n == 0: private()"),
        (2, "n = task.current_round if task.current_round is not None else 0\nif n == 0: private()"),
        (2, "def is_first(task): return task.current_round == 0\nif is_first(task): private()"),
        (3, "def take(): return task.params, task.current_round\nparams, n = take()\nif n == 0: private()"),
        (2, "state['n'] = task.current_round\nif state['n'] == 0: private()"),
        (4, "def take():\n    global n\n    n = task.current_round\nif n == 0: private()"),
        (3, "current_round = 0\ncurrent_round = task.current_round\nif current_round == 0: private()"),
        (1, "if task.current_round == 0: noise = float(1)\ntrain(noise)"),
        (2, "match task.current_round:\n    case 0: private()"),
    ],
)
def test_a_set_up_that_would_be_skipped_is_refused_with_its_line(refusal, line, script):
    assert f"line {line} of client.py chooses code for round " in refusal(script)


@pytest.mark.parametrize(
    "script",
    [
        "if engine is None: private()",
        "if task.current_round == 0: evaluate()  # resume: ok",
        "if task.current_round == 0: print('starting')",
        "if task.current_round == 1: raise ValueError",
        "if task.current_round == 0 or engine is None: private()",
        "if task.current_round == 3: unfreeze()",
        "if task.current_round % 5 == 0: evaluate()",
        "if task.current_round == task.total_rounds - 1: save()",
        "rate = 0.1 if task.current_round == 0 else 0.01",
        "if task.current_round == 0: epochs = 5\nelse: epochs = 1",
        "def a():\n    n = task.current_round\ndef b():\n    for n in range(3):\n        if n == 0: first_batch()",
        "if not losses[current_round]: measure()",
        "current_round = 0\nif current_round == 0: private()\ncurrent_round += 1",
        "for current_round in range(9):\n    if current_round == 0: private()",
        "if task.current_round == 0:\n    wandb.log({})\n    self.log_info(a, b)\n    writer.add_scalar('a', 1)",
        "if task.current_round == 0:\n    n = len(data)\n    for name in params: print(name, n)",
        "score = evaluate() if task.current_round > 0 else float('nan')",
        "if (\n    task.current_round == 0\n):  # resume: ok\n    evaluate()",
        "if task.current_round < 2: freeze()\nelse: unfreeze()",
        "if current_round ==",
    ],
)
def test_other_scripts_go_on(refusal, script):
    assert refusal(script) is None


@pytest.mark.parametrize("executed", [False, True])
def test_under_a_quorum_a_site_whose_round_0_closed_during_its_download_is_refused_too(refusal, executed):
    told = refusal("if task.current_round == 0: private()", resumed=False, earlier=[(0, executed)])
    assert (told is None) == executed


def test_a_run_that_starts_at_a_later_round_never_had_round_0(refusal):
    assert refusal("if task.current_round == 0: private()", start_round=1) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_module_that_the_script_calls_is_read_too(refusal, encoding):
    helper = {"custom/lib/dp.py": "def prepare(n):\r\n    if n == 0:\r\n        private()\r\n"}
    assert "line 2 of lib/dp.py" in refusal("dp.prepare(task.current_round)", encoding=encoding, **helper)


def test_so_is_a_script_that_the_site_has_installed(refusal, tmp_path):
    (tmp_path / "own.py").write_text("if task.current_round == 0: private()")
    config = {"config/config_fed_client.json": json.dumps({"command": f"python3 {tmp_path}/own.py --fast"})}
    assert "line 1 of own.py" in refusal(**config)


class Budget(Filter):
    def process(self, shareable, fl_ctx):
        self.spent = self.spent + 0.1


class Remaining(Filter):
    def process(self, shareable, fl_ctx):
        self.left = max(0, self.left - 0.1)


class Accounted(Filter):
    def process(self, shareable, fl_ctx):
        self.accountant.step(noise_multiplier=1, sample_rate=0.1)


class Counting(Filter):
    def process(self, shareable, fl_ctx):
        self.seen += 1  # resume: ok


class Stricter(SVTPrivacy):
    pass


@pytest.mark.parametrize("filter", [SVTPrivacy(), Stricter(), Budget(), Remaining(), Accounted()])
def test_a_filter_that_keeps_a_count_is_refused(refusal, filter):
    assert f"the filter {type(filter).__name__} adds to " in refusal(filter=filter)


def test_so_is_one_of_the_sites_privacy_scope(refusal):
    (scope := Scope()).add_task_result_filter(SVTPrivacy(), "out")
    assert "the filter SVTPrivacy" in refusal(scope=scope)


@pytest.mark.parametrize(
    "filter", [PercentilePrivacy(), ExcludeVars("a"), ConvertWeights("weights_to_diff"), Counting()]
)
def test_other_filters_go_on(refusal, filter):
    assert refusal(filter=filter) is None


def test_so_does_nvflares_quantiser_whose_count_is_only_for_a_lock(refusal, monkeypatch):
    for name in ("bitsandbytes", "bitsandbytes.functional"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    from nvflare.app_opt.pt.quantization.quantizer import ModelQuantizer

    assert refusal(filter=ModelQuantizer("float16")) is None


def test_a_site_that_only_sat_out_a_round_keeps_its_filters(refusal):
    assert refusal(filter=SVTPrivacy(), resumed=False) is None
