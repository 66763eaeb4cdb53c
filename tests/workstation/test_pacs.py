"""The product's headline on real photographs and a real ResNet-18."""

import numpy as np
import pytest
from support import SHARED

from edge_adapt import Runtime, evaluation
from edge_adapt.datasets import read_dataset
from edge_adapt_export import backbones, export

pytestmark = pytest.mark.skipif(not (SHARED / "pacs").exists(), reason="PACS and its models are not in ../shared")


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    path, weights = tmp_path_factory.mktemp("pacs") / "a.eab", SHARED / "models/resnet18-without-cartoon.safetensors"
    sources = [read_dataset(SHARED / "pacs" / domain)[::6] for domain in ("art_painting", "photo", "sketch")]
    validation = read_dataset(weights.with_suffix(".validation.txt"))[:400]
    manifest = export(backbones.load("resnet18", weights, 7, 224), sources, path, validation=validation)
    assert (manifest.precision, manifest.report["adapted_layers"]) == ("int8", 15)
    return path


def test_both_engines_gain_on_an_unseen_domain_and_agree(pacs):
    samples, labels = evaluation.shuffled(read_dataset(SHARED / "pacs/cartoon"))[:1200], []
    for method, engine in (("none", "onnx"), ("adapac", "onnx"), ("adapac", "torch")):
        with Runtime(pacs, method=method, engine=engine) as runtime:
            labels.append(np.array([answer.label for answer in runtime.stream(sample.path for sample in samples)]))
    frozen, adapted, _ = (np.mean(found == [sample.label for sample in samples]) for found in labels)
    assert frozen == pytest.approx(0.746, abs=0.03)
    assert adapted > frozen + 0.05
    assert np.mean(labels[1] == labels[2]) >= 0.99
