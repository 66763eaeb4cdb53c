import pytest

from edge_adapt import device, sessions
from edge_adapt.diagnosis import install_problems


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_the_tightest_limit_of_a_nested_cgroup_counts(tmp_path):
    limits = {"a/b/memory.max": "max", "a/memory.max": 500, "memory.max": 900, "a/cpu.max": "50000 100000"}
    root = system(tmp_path, {"proc/self/cgroup": "0::/a/b"} | {f"sys/fs/cgroup/{k}": v for k, v in limits.items()})
    assert (device.memory_limit(root), device.cores(root)) == (500, 1)


@pytest.mark.parametrize(("value", "limit"), [(700, 700), (9223372036854771712, None)])
def test_version_1_cgroups(tmp_path, value, limit):
    root = system(tmp_path, {"proc/self/cgroup": "4:memory:/x", "sys/fs/cgroup/memory/memory.limit_in_bytes": value})
    assert device.memory_limit(root) == limit


def test_a_jetsons_sensors(tmp_path):
    zones = {"0/type": "PMIC-Die", "0/temp": 100000, "1/type": "cpu", "1/temp": 48500, "2/type": "cv0", "2/temp": ""}
    rails = {
        "in1_label": "VDD_IN",
        "in1_input": 5000,
        "curr1_input": 1200,
        "in2_label": "VDD_SOC",
        "in2_input": 5000,
        "curr2_input": 300,
    }
    system(tmp_path, {f"sys/class/thermal/thermal_zone{k}": v for k, v in zones.items()})
    system(tmp_path, {f"sys/bus/i2c/devices/1-0040/hwmon/hwmon1/{k}": v for k, v in rails.items()})
    assert (device.temperature_c(tmp_path), device.power_w(tmp_path)) == (48.5, 6.0)


def test_clashing_installs_are_named():
    assert "overwrite" in install_problems({"onnxruntime": "1", "onnxruntime-gpu": "1"}, "6.1", "x86_64")[0]
    assert "NVIDIA" in install_problems({"onnxruntime": "1.23.0"}, "5.15.148-tegra", "aarch64")[0]
    assert install_problems({"onnxruntime-gpu": "1.23.0"}, "5.15.148-tegra", "aarch64") == []


def test_a_float_stem_goes_to_tensorrt_with_a_cache_and_a_shape_profile(monkeypatch, tmp_path):
    monkeypatch.setattr(sessions, "available_providers", lambda: ["tensorrt", "cuda", "cpu"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [sessions.choose_provider("auto", precision) for precision in ("fp16", "int8")] == ["tensorrt", "cpu"]
    (_, options), (second, _), _ = sessions.provider_list("tensorrt", "abc", 224, 2, 4)
    assert options["trt_engine_cache_path"] == str(tmp_path / "edge-adapt/abc-2")
    assert (options["trt_profile_max_shapes"], second) == ("pixels:2x224x224x3", "CUDAExecutionProvider")
