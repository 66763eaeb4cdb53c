import json
import pickle
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from hypothesis import given, strategies
from PIL import Image
from support import ROOT, Tiny, learned

from edge_adapt import EdgeAdaptError, Runtime
from edge_adapt.bundle import REFERENCE, Bundle
from edge_adapt.datasets import read_dataset
from edge_adapt.head import stages
from edge_adapt.sessions import open_session
from edge_adapt.stem import Stem
from edge_adapt.synthetic import blobs
from edge_adapt_export import Preprocessing, backbones, export, export_run, rehearsal, stems
from edge_adapt_export.graphs.surgery import fold_first_stride
from edge_adapt_export.graphs.tracing import Normalise, serialise, trace_stem


@pytest.fixture(scope="module")
def few(digits):
    """Two classes, one of which has a single image."""
    samples = read_dataset(digits / "lab")
    return [s for s in samples if s.label == "one"][:30] + [s for s in samples if s.label == "two"][:1]


def weights_of(digits, out):
    source = ("--source", digits / "lab", "--size", 24, "--mean", "0.5,0.5,0.5", "--std", "0.5,0.5,0.5")
    return ("export", "--backbone", "small", "--weights", digits / "run/model.safetensors", *source, "--out", out)


MODELS = {
    "own": (Tiny, "fp32", 24),
    "fp16": (Tiny, "fp16", 24),
    "no batch norm": (lambda: timm.create_model("test_vit", num_classes=2, img_size=32), "auto", 32),
    "torchvision": (lambda: torchvision.models.mobilenet_v3_small(num_classes=2, width_mult=0.25), "fp32", 64),
    "d4": (lambda: backbones.create("small-d4", 2), "fp32", 24),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_bundle_computes_what_its_model_does_and_adapts(kind, few, frames, tmp_path):
    build, precision, size = MODELS[kind]
    torch.manual_seed(0)
    model, preprocessing = build(), Preprocessing(size, 0.9)
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = None
    model(Normalise(preprocessing)(torch.tensor(blobs(size, 8))))
    export(
        model,
        few,
        tmp_path / "a.eab",
        labels=["two", "one"],
        preprocessing=preprocessing,
        precision=precision,
        check=False,
    )
    assert model.training
    pixels = np.stack([preprocessing.pixels(frame) for frame in frames[:4]])
    expected = model.eval()(Normalise(preprocessing)(torch.tensor(pixels))).log_softmax(1).detach()
    with Runtime(tmp_path / "a.eab", engine="onnx") as runtime:
        head = runtime._shared.head
        logits = Stem(runtime.bundle).run(list(pixels))[:, : head["classifier"].shape[1]] @ head["classifier"].T
        found = (logits + head["classifier_bias"]) @ [1, -1]
        np.testing.assert_allclose(found, expected[:, 0] - expected[:, 1], atol=2e-3 if kind == "fp16" else 1e-4)
        assert len(list(runtime.stream([sample.path for sample in few] * 3))) == 93
        assert runtime.self_check() < 1e-3
        assert learned(runtime)["memory/x"].size


def test_site_statistics_mean_the_same_as_an_input_as_a_constant_and_in_float(bundle, digits, frames, tmp_path):
    export_run(digits / "run", tmp_path / "float.eab", precision="fp32")
    int8, exact = Stem(Bundle(bundle)), Stem(Bundle(tmp_path / "float.eab"))
    noise = np.random.default_rng(0).uniform(-0.2, 0.2, Bundle(bundle).arrays(REFERENCE)["moments"].shape)
    site = (noise + np.array([[1], [0]])).astype(np.float32)
    pinned, expected = int8.run(frames[:8], site), exact.run(frames[:8], site)
    np.testing.assert_allclose(int8.run(frames[:8], site, pin=False), pinned, atol=1e-5)
    np.testing.assert_allclose(exact.run(frames[:8], site, pin=False), expected, atol=1e-3)
    assert np.linalg.norm(pinned - expected) < 0.25 * np.linalg.norm(exact.run(frames[:8]) - expected)


@pytest.mark.parametrize(("kernel", "padding"), [(7, 3), (3, 1), (3, 0), (5, 2), (2, 0), (4, 1)])
def test_folding_the_first_stride_changes_no_output(kernel, padding):
    graph = trace_stem(torch.nn.Conv2d(3, 4, kernel, 2, padding), Preprocessing(12))
    folded, inputs = fold_first_stride(graph), {"pixels": blobs(12, 3)}
    assert folded is not graph
    np.testing.assert_allclose(*(open_session(serialise(g)).run(None, inputs)[0] for g in (folded, graph)), atol=1e-5)


def test_graphs_suit_old_runtimes_and_any_processor_and_name_no_path(bundle):
    with zipfile.ZipFile(bundle) as members:
        graphs = {name: onnx.load_from_string(members.read(name)) for name in members.namelist() if ".onnx" in name}
    assert len(graphs) == 4
    for graph in graphs.values():
        assert graph.ir_version <= 10
        assert {entry.version for entry in graph.opset_import if not entry.domain} == {18}
    weights = [onnx.numpy_helper.to_array(t) for t in graphs["stem.onnx"].graph.initializer if t.data_type == t.INT8]
    assert 2 * 255 * max(np.abs(weight.astype(int)).max() for weight in weights) < 2**15
    constants = {tensor.name for tensor in graphs["stem.onnx"].graph.initializer}
    convolutions = [node for node in graphs["stem.onnx"].graph.node if node.op_type == "QLinearConv"]
    assert {(node.input[2] in constants, node.input[8] in constants) for node in convolutions} == {
        (True,) * 2,
        (False,) * 2,
    }
    assert str(ROOT).encode() not in bundle.read_bytes()


def test_a_model_that_site_statistics_harm_ships_without_them(digits, tmp_path, monkeypatch):
    right = np.ones(200, bool)
    assert rehearsal.is_harm(right, np.arange(200) >= 12)
    assert not rehearsal.is_harm(right, np.arange(200) >= 4)
    model = backbones.load("small", digits / "run/model.safetensors", 10, 24)
    validation = read_dataset(digits / "installed") + read_dataset(digits / "site")[::10]
    monkeypatch.setattr(rehearsal, "is_harm", lambda frozen, adapted: frozen.mean() > 0.5)
    preprocessing = Preprocessing(24, None, (0.5,) * 3, (0.5,) * 3)
    export(model, digits / "lab", tmp_path / "a.eab", validation=validation, preprocessing=preprocessing, check=False)
    with Runtime(tmp_path / "a.eab") as runtime:
        list(runtime.stream(sample.path for sample in validation[:128]))
        assert "site" not in learned(runtime)
        assert runtime.bundle.manifest.site_offset is None
        assert learned(runtime)["memory/x"].size


def test_auto_keeps_fp32_where_int8_disagrees(few, tmp_path, monkeypatch):
    monkeypatch.setattr(stems, "LEAST_COSINE", 1.1)
    assert export(Tiny(), few, tmp_path / "a.eab", preprocessing=Preprocessing(8), check=False).precision == "fp32"


@pytest.mark.parametrize("stage", ["input", "layer3", "layer4.0"])
def test_the_two_parts_of_a_split_make_the_whole(stage):
    model, x = timm.create_model("test_resnet").eval(), torch.randn(2, 3, 32, 32)
    front, back = stages.split(model, stage)
    torch.testing.assert_close(model.fc(back(front(x))), model(x))


@pytest.mark.parametrize("stage", ["input", "layer4"])
def test_a_split_head_learns_through_export_run_and_evaluate(stage, digits, listing, tmp_path, main, refused):
    torch.manual_seed(0)
    safetensors.torch.save_file(
        timm.create_model("test_resnet", num_classes=10, zero_init_last=False).state_dict(), tmp_path / "w.safetensors"
    )
    words = (
        "--backbone",
        "test_resnet",
        "--weights",
        tmp_path / "w.safetensors",
        "--source",
        digits / "installed",
        "--size",
        32,
    )
    assert main("export", *words, "--split", stage, "--skip-checks", "--out", tmp_path / "a.eab")[0] == 0
    assert json.loads(main("evaluate", tmp_path / "a.eab", listing, "--json")[1])["adapted"]["scored"] == 150
    assert "needs the torch engine" in refused("run", tmp_path / "a.eab", listing, "--engine", "onnx")
    with Runtime(tmp_path / "a.eab") as runtime:
        list(runtime.stream(sample.path for sample in read_dataset(digits / "installed")))
        learner = runtime._sources["default"].adapter.learner
        inputs = learner.step_inputs(np.arange(8), np.random.default_rng(0), 1.0) | {"rate": np.array(1, np.float32)}
        moved = [
            name for name, value in runtime._shared.engine.update(inputs).items() if "velocity" in name and value.any()
        ]
    assert any("layer4" in name for name in moved)
    assert any("model.conv1" in name for name in moved) == (stage == "input")
    assert "no stage named layer9" in refused("export", *words, "--split", "layer9", "--out", tmp_path / "b.eab")


def test_mismatches_are_refused_by_cause(digits, tmp_path, refused):
    words, names = weights_of(digits, tmp_path / "a.eab"), sorted(path.name for path in (digits / "lab").iterdir())
    (tmp_path / "labels.txt").write_text("\n".join([names[1], names[0], *names[2:]]))
    assert "give it with --labels" in refused(*words, "--labels", tmp_path / "labels.txt")
    assert "give the settings used in training" in refused(*words, "--mean", "0,0,0", "--std", "1,1,1")
    assert "0 to 1 scale" in refused(*words, "--mean", "128,128,128")
    assert "does not fit resnet18" in refused(*words, "--backbone", "resnet18")
    assert "no backbone named resnet17" in refused(*words, "--backbone", "resnet17")
    assert not (tmp_path / "a.eab").exists()
    with pytest.raises(EdgeAdaptError, match="has 10 classes and the labels name 3"):
        backbones.load("small", digits / "run/model.safetensors", 3, 24)


def test_a_thousand_classes_with_three_images_each(tmp_path):
    rng = np.random.default_rng(0)
    for label, picture in enumerate(rng.integers(20, 230, (1000, 8, 8, 3), np.uint8)):
        (tmp_path / f"data/{label:03}").mkdir(parents=True)
        for number in range(3):
            Image.fromarray(picture + rng.integers(0, 20, picture.shape, np.uint8)).save(
                tmp_path / f"data/{label:03}/{number}.png"
            )
    export(Tiny(1000, 64), tmp_path / "data", tmp_path / "a.eab", preprocessing=Preprocessing(8), check=False)
    with Runtime(tmp_path / "a.eab", engine="onnx") as runtime:
        answers = list(runtime.stream(sorted(tmp_path.glob("data/*/0.png"))))
        assert learned(runtime)["memory/posteriors"].shape[1] == 1000
    assert all(0 < answer.confidence <= 1 for answer in answers)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_weights_file_runs_no_code(tmp_path):
    (tmp_path / "w.pt").write_bytes(pickle.dumps(Marker(tmp_path / "ran"), 2))
    with pytest.raises(EdgeAdaptError, match="more than tensors"):
        backbones.read_weights(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
@given(place=strategies.floats(0, 1, exclude_max=True), flip=strategies.integers(0, 255))
def test_a_damaged_weights_file_reads_or_is_a_clear_error(tmp_path, name, place, flip):
    path = tmp_path / name
    (torch.save if name == "w.pt" else safetensors.torch.save_file)({"module.a": torch.ones(3)}, path)
    assert list(backbones.read_weights(path)) == ["a"]
    data = bytearray(path.read_bytes())
    data[int(place * len(data))] ^= flip
    path.write_bytes(data if flip else data[: int(place * len(data))])
    try:
        assert len(backbones.read_weights(path)) == 1
    except EdgeAdaptError as error:
        assert name in str(error)
