import re

import pytest
from support import command, records

from edge_adapt import EdgeAdaptError, Runtime, device
from edge_adapt.budget import parse_size


@pytest.mark.parametrize(("text", "size"), [("256MB", 256e6), ("1.5 GiB", 1.5 * 2**30), ("64m", 64e6)])
def test_sizes_as_typed(text, size):
    assert parse_size(text) == size


def test_a_size_without_a_unit_is_not_guessed():
    with pytest.raises(EdgeAdaptError, match="256MB"):
        parse_size("256")


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_the_least_memory_that_a_refusal_names_is_enough(bundle, listing, tmp_path, engine):
    words = ("run", bundle, listing, "--engine", engine, "--metrics", tmp_path / "m.jsonl", "--max-memory")
    least = int(re.search(r"at least (\d+)MB", command(*words, "10MB").stderr)[1])
    done = command(*words, f"{least}MB")
    assert f"{engine.replace('auto', 'onnx')} engine" in done.stderr
    assert records(tmp_path / "m.jsonl")[-1]["peak_rss_mib"] * 2**20 <= least * 1e6


def test_a_cgroup_limit_is_honoured(bundle, monkeypatch):
    monkeypatch.setattr(device, "memory_limit", lambda: 20_000_000)
    with pytest.raises(EdgeAdaptError, match="limit of 20MB is too small"):
        Runtime(bundle, max_memory="8GB")
