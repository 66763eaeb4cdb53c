"""What is installed on this device, and what is wrong with it."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from edge_adapt import device
from edge_adapt.errors import EdgeAdaptError

ONNX_RUNTIMES = tuple(f"onnxruntime{kind}" for kind in ("", "-gpu", "-openvino", "-directml", "-qnn", "-training"))
PACKAGES = (
    "edge-adapt",
    "numpy",
    "pillow",
    *ONNX_RUNTIMES,
    "torch",
    "timm",
    "av",
    "paho-mqtt",
    "aiohttp",
    "pillow-heif",
)


def diagnose(bundle: Path | None, **options: Any) -> dict[str, Any]:
    """Describe the install, and try `bundle` on it. `problems` is empty if all is well."""
    versions = {name: found.version for name in PACKAGES for found in list(metadata.distributions(name=name))[:1]}
    limit = device.memory_limit()
    problems = install_problems(versions, platform.release(), platform.machine())
    report: dict[str, Any] = {
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": device.processor(),
        "available_mib": round(device.available_mib()),
        "memory_limit_mib": limit and round(limit / device.MIB),
        "versions": versions,
    }
    try:
        from edge_adapt.runtime import Runtime
        from edge_adapt.sessions import available_providers

        report["providers"] = available_providers()
        if bundle:
            with Runtime(bundle, **options) as runtime:
                report["runtime"] = runtime.describe()
                report["stem_error"] = round(runtime.self_check(), 5)
    except (EdgeAdaptError, ImportError) as error:
        problems.append(str(error))
    return report | {"problems": problems}


def install_problems(versions: dict[str, str], kernel: str, machine: str) -> list[str]:
    runtimes = [name for name in ONNX_RUNTIMES if name in versions]
    problems = []
    if len(runtimes) > 1:
        problems.append(f"{' and '.join(runtimes)} overwrite each other: uninstall both, then install one")
    if "tegra" in kernel and runtimes == ["onnxruntime"]:
        problems.append("this Jetson has the CPU-only onnxruntime: install NVIDIA's onnxruntime-gpu in its place")
    if machine == "aarch64" and versions.get("onnxruntime") == "1.21.0":
        problems.append("onnxruntime 1.21.0 crashes on a Raspberry Pi 4: install another version")
    return problems
