import json
import subprocess
import sys

from support import ROOT


def tool(name, *words):
    return subprocess.run(
        [sys.executable, ROOT / f"tools/{name}.py", *map(str, words)], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_the_accuracy_benchmark_scores_as_evaluate_does(bundle, digits, tmp_path, main):
    streams = ("shuffled", "skew-90", "bursts", "dark-sudden", "in-turn", "signal-loss")
    options = ("--validation", digits / "lab", "--weights", digits / "run/model.safetensors", "--seeds", 1, "--jobs", 1)
    tool(
        "accuracy",
        "--bundle",
        bundle,
        "--site",
        digits / "site",
        *options,
        "--streams",
        *streams,
        "--methods",
        "adapac",
        "batch-statistics",
        "--out",
        tmp_path,
    )
    overall = json.loads((tmp_path / "accuracy.json").read_text())["tables"][0]
    evaluated = json.loads(main("evaluate", bundle, digits / "site", "--json")[1])
    assert [row["accuracy"] for row in overall] == list(streams)
    assert abs(overall[0]["frozen"] - 100 * evaluated["frozen"]["accuracy"]) < 1e-6
    assert min(overall[0]["adapac"], overall[0]["batch-statistics"]) > overall[0]["frozen"]
    assert (tmp_path / "accuracy.png").stat().st_size


def test_the_resource_benchmark_reports_each_contender(bundle, digits, tmp_path):
    options = (
        "--weights",
        digits / "run/model.safetensors",
        "--frames",
        64,
        "--baseline-frames",
        64,
        "--engines",
        "onnx",
    )
    tool("resources", bundle, "--site", digits / "site", *options, "--out", tmp_path)
    rows, [ratios] = json.loads((tmp_path / "resources.json").read_text())["tables"]
    assert [row["contender"].split(",")[0] for row in rows] == ["bare stem", "model", "fp32", "tent"]
    assert 0 < ratios["RAM / tent"] < 1


def test_kills_lose_nothing(bundle, digits):
    assert " 0 lost" in tool("kills", bundle, digits / "site", "--kills", 6)
