"""What this device has and is using: cores, memory, temperature and power."""

import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

MIB = 2**20
ROOT = Path("/")


def _text(path: Path) -> str:
    """A kernel file's text, or nothing where this device lacks it or its sensor is asleep."""
    try:
        # Unbuffered, because a sleeping Jetson sensor answers EAGAIN, which the text layer trips over.
        with path.open("rb", buffering=0) as file:
            return (file.read() or b"").decode().strip()
    except OSError:
        return ""


def _cgroup_values(name: str, controller: str, root: Path) -> Iterator[str]:
    """Yield one setting of this process's control group and of each group above it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                yield _text(root / "sys/fs/cgroup" / controller / folder / name)


def memory_limit(root: Path = ROOT) -> int | None:
    """The tightest cgroup limit on this process, in bytes. psutil does not see it."""
    values = [*_cgroup_values("memory.max", "", root), *_cgroup_values("memory.limit_in_bytes", "memory", root)]
    return min((int(value) for value in values if value.isdigit() and int(value) < 2**60), default=None)


def cores(root: Path = ROOT) -> int:
    """The physical cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [value.split() for value in _cgroup_values("cpu.max", "", root) if value[:1].isdigit()]
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas]
    return min(allowed, psutil.cpu_count(logical=False) or allowed, *limits)


def rss_mib() -> float:
    return psutil.Process().memory_info().rss / MIB


def peak_rss_mib() -> float:
    # On Linux, getrusage also counts the parent's memory at the time of the fork.
    for line in _text(ROOT / "proc/self/status").splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) / 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / MIB
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MIB


def available_mib() -> float:
    return psutil.virtual_memory().available / MIB


def cuda_peak_mib() -> float | None:
    """The most that PyTorch has held on the GPU. On a Jetson that is the same RAM, but not in RSS."""
    torch = sys.modules.get("torch")
    return torch.cuda.max_memory_reserved() / MIB if torch and torch.cuda.is_initialized() else None


def temperature_c(root: Path = ROOT) -> float | None:
    """The hottest thermal zone, bar a Jetson Nano's PMIC, which always reads 100."""
    zones = (zone for zone in root.glob("sys/class/thermal/thermal_zone*") if "PMIC" not in _text(zone / "type"))
    readings = (_text(zone / "temp") for zone in zones)
    return max((int(reading) / 1000 for reading in readings if reading.isdigit()), default=None)


def power_w(root: Path = ROOT) -> float | None:
    """A Jetson's input power: its `VDD_IN` rail, or the sum of its rails where it has none."""
    rails = {}
    for label in root.glob("sys/bus/i2c/devices/*/hwmon/hwmon*/in*_label"):
        number = label.name.removeprefix("in").removesuffix("_label")
        millivolts, milliamps = (_text(label.with_name(f"{kind}{number}_input")) for kind in ("in", "curr"))
        if millivolts.isdigit() and milliamps.isdigit() and "sum" not in _text(label).lower():
            rails[_text(label)] = int(millivolts) * int(milliamps) / 1e6
    return rails.get("VDD_IN", sum(rails.values())) if rails else None


def processor() -> str:
    """The processor's name, and whether it has the instructions that make int8 fast."""
    lines = _text(ROOT / "proc/cpuinfo").splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = fields.get("model name") or fields.get("Model") or platform.processor() or platform.machine()
    flags = (fields.get("flags") or fields.get("Features") or "").split()
    fast = [flag for flag in ("avx512_vnni", "avx_vnni", "asimddp") if flag in flags]
    return f"{name} ({', '.join([f'{cores()} cores', *fast[:1]])})"
