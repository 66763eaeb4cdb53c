import json
import shutil
import subprocess
import sys

import pytest
import torch
from support import COMMAND, free_port, running, until

from edge_adapt import EdgeAdaptError
from edge_adapt_export import Preprocessing, Settings, data, train
from edge_adapt_export.training import augment, loading, runs

TINY = {"backbone": "small", "preprocessing": Preprocessing(8)}


def weights(run):
    return (run / "model.safetensors").read_bytes()


def words(digits, out, epochs):
    source = ("--source", digits / "installed", "--site", digits / "installed")
    return ["train", *source, "--backbone", "small", "--size", 8, "--epochs", epochs, "--device", "cpu", "--out", out]


def test_resuming_after_a_kill_is_exact(digits, tmp_path, main, refused):
    with running(*COMMAND, *words(digits, tmp_path / "killed", 8), stderr=subprocess.DEVNULL):
        until((tmp_path / "killed/checkpoint.pt").exists, 200)
    assert "finish it with train --resume" in refused("export", tmp_path / "killed", "--out", tmp_path / "a.eab")
    assert "pass --resume" in refused(*words(digits, tmp_path / "killed", 8))
    assert "other settings" in refused(*words(digits, tmp_path / "killed", 9), "--resume")
    main(*words(digits, tmp_path / "killed", 8), "--resume")
    main(*words(digits, tmp_path / "whole", 8))
    assert weights(tmp_path / "killed") == weights(tmp_path / "whole")


def test_two_ranks_share_an_epoch(digits, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run(
        [*launcher, f"--master-port={free_port()}", "-m", "edge_adapt", *map(str, words(digits, tmp_path, 3))],
        check=True,
    )
    state = torch.load(tmp_path / "checkpoint.pt")["trainer"]
    assert state["schedule"]["last_epoch"] == 3 * 2
    assert state["history"][-1]["ce_loss"] < state["history"][0]["ce_loss"]
    assert (tmp_path / "report.html").exists()


def test_site_labels_are_only_tracked(digits, tmp_path):
    flat = tmp_path / "flat"
    for number, sample in enumerate(runs._site_samples(digits / "installed")):
        flat.mkdir(exist_ok=True)
        shutil.copy(sample.path, flat / f"{number}.png")
    histories = [
        train(
            Settings([digits / "installed"], site=site, epochs=2, **TINY), tmp_path / f"run-{site.name}", device="cpu"
        )["history"]
        for site in (digits / "installed", flat)
    ]
    assert weights(tmp_path / "run-installed") == weights(tmp_path / "run-flat")
    assert [history[-1]["tgt_acc"] is None for history in histories] == [False, True]


def test_untidy_data_trains_and_the_report_shows_names_as_text(digits, tmp_path, caplog):
    for domain, source, name in (("a", "one", "<b>one"), ("a", "two", "two"), ("b", "six", "six")):
        shutil.copytree(digits / "installed" / source, tmp_path / domain / name)
    (tmp_path / "a/two/broken.png").write_text("no")
    run = train(Settings([tmp_path / "a", tmp_path / "b"], epochs=30, patience=1, lr=1e-12, **TINY), tmp_path / "run")
    assert run["labels"] == ["<b>one", "six", "two"]
    assert len(run["history"]) < 30
    assert run["history"][-1]["da_loss"] > 0
    assert sum("broken.png" in message for message in caplog.messages) == 1
    assert "source 1 has no images of: six" in caplog.messages
    report = (tmp_path / "run/report.html").read_text()
    assert "&lt;b&gt;one" in report
    assert "<b>one" not in report
    assert report.count("data:image") >= 3 + 3 * 5


def test_validation_images_are_never_trained_on(digits):
    run = json.loads((digits / "run/run.json").read_text())
    assert not {path for path, _ in run["train"]} & {path for path, _ in run["validation"]}
    with pytest.raises(EdgeAdaptError, match="also a validation image"):
        data.gather(digits / "lab", validation=digits / "lab")


@pytest.mark.parametrize("spelling", ["One", "one.", "ｏｎｅ"])
def test_two_spellings_of_a_class_are_not_taken_for_two_classes(site, spelling):
    samples = [site[0]._replace(label=spelling), *site[1:100]]
    with pytest.raises(EdgeAdaptError, match="look like one"):
        data.gather(samples)
    assert len(data.gather(samples, labels=sorted({sample.label for sample in samples})).labels) == 11


def test_rare_classes_are_drawn_as_often_as_common_ones_with_or_without_the_cache(site, monkeypatch):
    samples = [s for s in site if s.label == "one"] + [s for s in site if s.label == "two"][:2]
    cached = loading.ImageSet(samples, ["one", "two"], Preprocessing(8))
    monkeypatch.setattr(loading, "CACHE_SHARE", 0)
    uncached = loading.ImageSet(samples, ["one", "two"], Preprocessing(8))
    torch.manual_seed(0)
    [batch] = loading.draw(cached, 1, 400, balanced=True)
    assert cached.batch(batch)[1].float().mean().item() == pytest.approx(0.5, abs=0.1)
    assert torch.equal(cached.batch(batch)[0], uncached.batch(batch)[0])


@pytest.mark.parametrize("size", [4, 31, 96])
def test_augmentation_stays_in_range_and_differs_for_each_image(size):
    torch.manual_seed(0)
    changed = augment.strong(torch.rand(1, 3, size, size).repeat(32, 1, 1, 1))
    assert 0 <= changed.min() <= changed.max() <= 1.0001
    assert len(changed.flatten(1).unique(dim=0)) == 32
    assert augment.strong(torch.zeros(32, 3, size, size)).isfinite().all()
