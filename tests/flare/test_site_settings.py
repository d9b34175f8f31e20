"""What a site has chosen holds for its jobs, whether it stands in a variable or in its resources.json."""

import json

import pytest

from .test_missing_names import Client, Server, make, streaming  # noqa: F401


@pytest.fixture
def started(make, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "usual"))

    def started(settings, kind=Client, name="resources.json"):
        site = make(kind, streaming(eager=False, cache=True, folder=str(tmp_path / "the job's")))
        content = {"format_version": 2, "nvflare_tensor_stream": settings}
        (tmp_path / kind.__name__ / "local" / name).write_text(json.dumps(content))
        site.start()
        return site.components[0]._site

    return started


@pytest.mark.parametrize("off", ["off", "OFF", False])
def test_a_site_turns_off_its_caches_with_no_variable(started, off):
    client = started({"cache": off})._client
    assert (client.cache, client.hub_cache) == (None, None)


def test_a_site_turns_off_only_the_hub_cache_in_the_file_that_provisioning_wrote(started):
    client = started({"hub_cache": False}, name="resources.json.default")._client
    assert client.cache and client.hub_cache is None


def test_a_site_places_and_limits_its_cache(started, tmp_path):
    cache = started({"cache": str(tmp_path / "own"), "cache_bytes": 1000, "cache_scope": "site"})._client.cache
    assert (cache.folder, cache.most_bytes) == (tmp_path / "own", 1000)


@pytest.mark.parametrize("kind", [Client, Server])
def test_a_sites_folder_wins_over_the_jobs_and_over_a_variable(started, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("NVFLARE_TENSOR_STREAM_FOLDER", str(tmp_path / "variable"))
    assert started({"folder": str(tmp_path / "file")}, kind).options.folder == str(tmp_path / "file")


def test_a_variable_holds_for_what_the_file_leaves_open(started, tmp_path, monkeypatch):
    monkeypatch.setenv("NVFLARE_TENSOR_STREAM_FOLDER", str(tmp_path / "variable"))
    assert started({"cache": "off"}).options.folder == str(tmp_path / "variable")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"hubcache": "off"}, "has no setting 'hubcache'"),
        ({"cache": "relative"}, "must be the absolute path"),
        ({"cache_bytes": -1}, "whole number"),
        ({"send_error_text": "no thanks"}, 'must be "on" or "off"'),
        ({"folder": ["/a"]}, "must be the absolute path"),
        ("off", "must be an object"),
    ],
)
def test_a_setting_that_cannot_be_followed_stops_the_job_and_opens_no_cache(started, settings, words):
    site = started(settings)
    problem = site._greeting.fields["problem"]
    assert words in problem and "resources.json" in problem
    assert (site._client.cache, site._client.hub_cache) == (None, None)
