"""Run a bundle under the oldest supported libraries and on emulated 64-bit Arm, neither with PyTorch.

    python tools/portability.py model.eab list.txt --python python3.10

It needs Debian 12 with qemu-user-static, and downloads Debian's Arm Python and the Arm wheels.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import reporting

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = ("filelock", "natsort", "numpy", "onnxruntime", "pillow", "psutil", "safetensors", "tqdm")
ARM_PACKAGES = (
    *("python3.11-minimal", "libpython3.11-minimal", "libpython3.11-stdlib", "libc6", "libstdc++6", "libgcc-s1"),
    *("zlib1g", "libexpat1", "libssl3", "libffi8", "libbz2-1.0", "liblzma5", "libsqlite3-0"),
)
CORTEX_A76 = (
    "processor\t: {}\nFeatures\t: fp asimd asimddp\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    "CPU variant\t: 0x4\nCPU part\t: 0xd0b\nCPU revision\t: 1\n\n"
)
LEAST_AGREEMENT = 98


def call(*words: object, **options: Any) -> str:
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def oldest(python: str, folder: Path) -> list[object]:
    call(python, "-m", "venv", folder)
    call(folder / "bin/pip", "install", "--quiet", *LIBRARIES, "onnxruntime==1.20.1")
    return [folder / "bin/python"]


def arm(folder: Path) -> list[object]:
    (folder / "lists/partial").mkdir(parents=True)
    apt = (
        "apt-get",
        "-qq",
        "-oAPT::Architecture=arm64",
        "-oAPT::Architectures=arm64",
        f"-oDir::State::Lists={folder}/lists",
    )
    call(*apt, "update")
    call(*apt, "download", *ARM_PACKAGES, cwd=folder)
    for package in folder.glob("*.deb"):
        call("dpkg", "--extract", package, folder / "root")
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_17", "_2_26", "_2_27", "_2_28")]
    target = folder / "root/usr/lib/python3/dist-packages"
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--only-binary=:all:",
        "--python-version=3.11",
        *platforms,
        "--target",
        target,
        *LIBRARIES,
    )
    # ONNX Runtime reads /proc/cpuinfo, and crashes on the x86 host's. qemu looks under its root first.
    (folder / "root/proc").mkdir()
    (folder / "root/proc/cpuinfo").write_text("".join(CORTEX_A76.format(core) for core in range(os.cpu_count() or 1)))
    return ["qemu-aarch64-static", "-cpu", "cortex-a76", "-L", folder / "root", folder / "root/usr/bin/python3.11"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("source", type=Path, help="a folder or list of at least 128 images")
    parser.add_argument("--python", default="python3.10", help="a Python 3.10")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    rows, environment, expected = [], os.environ | {"PYTHONPATH": str(ROOT)}, None
    with tempfile.TemporaryDirectory() as scratch:
        for python in ([sys.executable], oldest(args.python, Path(scratch, "old")), arm(Path(scratch, "arm"))):
            command = (*python, "-m", "edge_adapt")
            doctor = json.loads(call(*command, "doctor", args.bundle, "--json", "--engine", "onnx", env=environment))
            lines = call(
                *command, "run", args.bundle, args.source, "--engine", "onnx", "--metrics", "-", env=environment
            )
            records = [json.loads(line) for line in lines.splitlines()]
            labels = [record["label"] for record in records if "label" in record]
            expected = expected or labels
            rows.append(
                {name: doctor[name] for name in ("system", "python", "stem_error")}
                | {name: doctor["versions"].get(name, "none") for name in ("onnxruntime", "torch")}
                | {
                    "frames": len(labels),
                    "updates": sum(record.get("prototype_loss") is not None for record in records),
                }
                | {"agreement": 100 * sum(a == b for a, b in zip(labels, expected, strict=True)) / len(labels)}
            )
    reporting.publish(args.out, "portability", [rows], None)
    sys.exit(any(row["agreement"] < LEAST_AGREEMENT or not row["updates"] for row in rows))


if __name__ == "__main__":
    main()
