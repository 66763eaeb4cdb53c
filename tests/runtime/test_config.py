import pytest
from support import ROOT

from edge_adapt import EdgeAdaptError
from edge_adapt.config import read_config


def test_the_shipped_example_reads():
    config = read_config(ROOT / "deploy/edge-adapt.toml")
    assert (config.sources[0].crop, config.thresholds) == ((0.25, 0, 0.75, 1), {"*": 0.6})


def test_a_file_from_windows_reads_and_its_paths_start_from_its_folder(tmp_path):
    (tmp_path / "a.toml").write_bytes(b'\xef\xbb\xbfstate = "saved"\r\nsources = ["inbox"]\r\n')
    config = read_config(tmp_path / "a.toml")
    assert (config.state, config.sources[0].location) == (str(tmp_path / "saved"), str(tmp_path / "inbox"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-memory = '1GB'", "max-memory is not a setting; did you mean max_memory"),
        ("port = '80'", "port must be a whole number"),
        ("threads = true", "threads must be a whole number"),
        ("threads = 0", "threads must be above 0"),
        ("[[sources]]\nname = 'a'", r"sources\[1\].location is missing"),
        ("[[sources]]\nlocation = 'a'\nfps = -1", r"sources\[1\].fps must be above 0"),
        ("[[sources]]\nlocation = 'a'\nport = 1", "move it above"),
        ("[sources]\nlocation = 'a'", r"\[\[sources\]\]"),
        ("port = ", "Invalid value"),
    ],
)
def test_mistakes_are_named_by_key(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(EdgeAdaptError, match=message):
        read_config(tmp_path / "a.toml")
