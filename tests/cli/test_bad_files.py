"""Files that are too deep, too large or oddly named get a message, and never a traceback or the terminal."""

import json
import os
import subprocess
import sys

import pytest

from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.journal import Averaged
from nvflare_tensor_stream.reporting.summary import load_summary

from ..checks.test_check import write_job
from ..workspaces import simulated

ESCAPE = "\x1b[2J"
SPOILERS = {
    "deep": lambda path: path.write_text('{"a": ' * 5000 + "1" + "}" * 5000),
    "less deep": lambda path: path.write_text('{"a": ' + "[" * 400 + "]" * 400 + "}"),
    "large": lambda path: os.truncate(path, 3 << 30),
}


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize("name", ["meta.json", "app/config/config_fed_server.json"])
@pytest.mark.parametrize("kind", ["deep", "less deep"])
def test_a_config_that_is_too_deep_is_named(tmp_path, capsys, monkeypatch, command, name, kind):
    monkeypatch.chdir(tmp_path)
    SPOILERS[kind](write_job(tmp_path / "job") / name)
    assert main([command, "job"]) == 1
    assert f"{name}: " in (said := "".join(capsys.readouterr())) and "is nested" in said


def test_a_config_of_gigabytes_is_named(tmp_path, capsys):
    SPOILERS["large"](write_job(tmp_path) / "meta.json")
    assert main(["check", str(tmp_path)]) == 1
    assert "meta.json: error: is larger than 64 MiB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "key"),
    [
        ('"min_clients": Infinity', "min_clients"),
        ('"resource_spec": {"a": {"num_of_gpus": NaN}}', "resource_spec.a.num_of_gpus"),
    ],
)
def test_a_number_that_is_not_finite_is_named_by_its_key(tmp_path, capsys, more, key):
    (write_job(tmp_path) / "meta.json").write_text(f'{{"name": "job", "deploy_map": {{"app": ["@ALL"]}}, {more}}}')
    assert main(["check", str(tmp_path)]) == 1
    assert f"error: {key} is not a finite number" in capsys.readouterr().out


@pytest.mark.parametrize(("side", "number"), [("server", "NaN"), ("client", "-Infinity")])
def test_so_is_one_in_a_sites_config(tmp_path, capsys, side, number):
    file = write_job(tmp_path) / f"app/config/config_fed_{side}.json"
    file.write_text(file.read_text().replace("{", f'{{"rates": [1, {number}], ', 1))
    assert main(["check", str(tmp_path)]) == 1
    assert f"{side}.json: error: rates.1 is not a finite number" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command",
    [
        *(f"{name} ~nobody-here/x" for name in ("run", "check", "report", "plan", "copy digits", "cache list --cache")),
        *(f"run digits --{flag} ~nobody-here/x" for flag in ("workspace", "resume", "data")),
        "submit digits --startup-kit ~nobody-here/x",
    ],
)
def test_a_path_in_the_home_of_nobody_is_named(tmp_path, capsys, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as ended:
        sys.exit(main(command.split()))
    assert ended.value.code and "~nobody-here, which is no user's home" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("count", "cause"), [(2147483647, "more than the 100000"), (99_999, "do not fit in this")])
def test_too_many_sites_are_refused_before_any_starts(tmp_path, capsys, count, cause):
    assert main(["run", "digits", "--clients", str(count), "--workspace", str(tmp_path)]) == 1
    assert f"{count} sites" in (said := capsys.readouterr().err) and cause in said


@pytest.mark.slow
def test_utf8_under_an_ascii_locale_is_blamed_on_the_locale(tmp_path):
    for name in ("meta.json", "app/config/config_fed_client.json"):
        path = (tmp_path if (tmp_path / "app").exists() else write_job(tmp_path)) / name
        path.write_bytes(json.dumps({**json.loads(path.read_text()), "note": "é"}, ensure_ascii=False).encode())
    locale = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "nvflare_tensor_stream.cli", "check", tmp_path]
    said = subprocess.run(command, env=locale, capture_output=True, text=True).stdout
    assert said.count("is UTF-8, but NVFlare reads it in the encoding of this locale, ascii") == 2
    assert "save it as" not in said


@pytest.mark.parametrize(
    "line",
    [
        "[" * 5000,
        '{"version": 1, "kind": "metrics", "time": 1, "site": "a", "task": "t", "round": [0], "values": {}}',
        '{"version": 1, "kind": "ended", "time": 1' + "0" * 400 + ', "status": "finished"}',
        None,
    ],
    ids=["deep", "of another type", "too large a number", "long"],
)
def test_a_journal_line_that_cannot_be_a_record_is_passed_over(tmp_path, line):
    journal = simulated(tmp_path, end=None)
    before = load_summary(tmp_path).to_json()
    with journal.path.open("a") as file:
        file.write(line) if line else file.truncate(200 << 20)
        file.write("\n")
    journal.add(Averaged(1.0, 7, ["a", "b"]))
    assert load_summary(tmp_path).to_json() == {**before, "averaged": {"count": 7, "names": ["a", "b"]}}


def test_no_command_sends_a_files_name_to_the_terminal_as_it_is(tmp_path, capsys):
    odd = write_job(tmp_path / f"job{ESCAPE}")
    simulated(tmp_path / "run")
    for words in (
        ["check", odd],
        ["check", odd / "absent"],
        ["report", odd],
        ["report", tmp_path / "run", "--html", odd / "page.html"],
        ["cache", "add", odd, "--cache", tmp_path],
        ["cache", "list", "--cache", odd / "absent"],
        ["copy", "digits", odd / "copy"],
    ):
        main(list(map(str, words)))
        assert "\x1b" not in (said := "".join(capsys.readouterr())) and r"job\x1b[2J" in said
