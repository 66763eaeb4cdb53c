import json
import shutil

import pytest
from support import records


def test_run_writes_a_record_for_each_input_in_order(bundle, site, tmp_path, main):
    (tmp_path / "cut.png").write_bytes(site[0].path.read_bytes()[:200])
    shutil.copy(site[1].path, tmp_path / "vérité 1.JPG")
    paths = [
        str(path) for path in (site[0].path, tmp_path / "cut.png", tmp_path / "gone.png", tmp_path / "vérité 1.JPG")
    ]
    (tmp_path / "list.txt").write_text("\n".join(paths))
    status, out, _ = main("run", bundle, tmp_path / "list.txt", "--metrics", tmp_path / "m.jsonl")
    found = [json.loads(line) for line in out.splitlines()]
    assert (status, [record["id"] for record in found]) == (0, paths)
    assert [set(record) for record in found[1:3]] == [{"id", "source", "error"}] * 2
    assert set(found[3]) == {
        "id",
        "source",
        "label",
        "confidence",
        "top",
        "reliable",
        "flags",
        "time",
        "latency_ms",
        "bundle",
    }
    assert found[3]["top"][0] == {"label": found[3]["label"], "score": found[3]["confidence"]}
    [batch] = records(tmp_path / "m.jsonl")
    assert (batch["batch"], batch["frames"], batch["dropped"]) == (1, 2, 0)
    assert batch["peak_rss_mib"] >= batch["rss_mib"] > 0


def test_images_from_a_wildcard_are_one_source_and_folders_are_each_their_own(bundle, digits, site, main):
    folders = [digits / "installed/one", digits / "installed/two"]
    _, out, _ = main("run", bundle, site[0].path, site[1].path, *folders)
    sources = [json.loads(line)["source"] for line in out.splitlines()]
    assert sources == ["images"] * 2 + [str(folder) for folder in folders for _ in folder.iterdir()]


def test_wrong_input_gets_one_line_that_names_it(bundle, listing, tmp_path, refused):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.eab").write_bytes(bundle.read_bytes()[:5000])
    assert "nowhere does not exist" in refused("run", bundle, tmp_path / "nowhere")
    assert "empty holds no images" in refused("run", bundle, tmp_path / "empty")
    assert "No such file" in refused("inspect", tmp_path / "none.eab")
    assert "cut.eab is damaged" in refused("run", tmp_path / "cut.eab", listing)
    assert "no class named 'cat'" in refused("run", bundle, listing, "--threshold", "cat=0.5")
    assert "crop must be" in refused("run", bundle, listing, "--crop", "0,0,640,480")
    assert "cannot write to /dev/full" in refused("run", bundle, listing, "--out", "/dev/full")


def test_evaluate_scores_the_same_answers_that_run_gives(bundle, site, listing, main):
    results = json.loads(main("evaluate", bundle, listing, "--json")[1])
    for name, method in (("frozen", "none"), ("adapted", "adapac")):
        labels = [
            json.loads(line)["label"] for line in main("run", bundle, listing, "--method", method)[1].splitlines()
        ]
        right = sum(label == sample.label for label, sample in zip(labels, site[:150], strict=True))
        assert results[name]["accuracy"] == pytest.approx(right / 150)


def test_inspect_bench_and_doctor_describe_the_bundle_and_device(bundle, main):
    described = json.loads(main("inspect", bundle, "--json")[1])
    assert (described["backbone"], described["precision"], len(described["labels"])) == ("small", "int8", 10)
    timed = json.loads(main("bench", bundle, "--json", "--frames", "128", "--fps", "1000")[1])
    assert timed["bundle"] == described["bundle"]
    assert timed["frame_latency_ms"]["p99"] >= timed["frame_latency_ms"]["p50"] > 0
    status, out, _ = main("doctor", bundle, "--json")
    assert (status, json.loads(out)["stem_error"], json.loads(out)["problems"]) == (0, 0, [])
    assert "onnxruntime" in main("doctor")[1]
