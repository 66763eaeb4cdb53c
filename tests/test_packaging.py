import shutil
import subprocess
import sys
import zipfile

from support import ROOT


def test_the_wheel_holds_every_source_file_and_a_light_install(tmp_path):
    for name in ("edge_adapt", "export"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        found = {name.replace("edge_adapt_export/", "export/") for name in wheel.namelist() if "dist-info" not in name}
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("METADATA"))).decode()
    assert found == expected
    always = [line for line in metadata.splitlines() if line.startswith("Requires-Dist") and "extra ==" not in line]
    assert not any(heavy in line for line in always for heavy in ("torch", "timm", "geomloss", "onnx>", "scikit"))
