"""Writes the samples of a new format version: an untrained toy model, and its state after 70 frames.

Samples of a released version are never written again.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import Tiny, learned

from edge_adapt import Runtime, bundle
from edge_adapt.synthetic import blobs
from edge_adapt_export import Preprocessing, export

name = Path(__file__).with_name(f"format-{bundle.FORMAT}")
torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    for number, frame in enumerate(blobs(8, 168)[128:]):
        Path(folder, "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(frame).save(Path(folder, "ab"[number % 2], f"{number}.png"))
    export(Tiny(), folder, f"{name}.eab", preprocessing=Preprocessing(8), precision="int8", check=False)
with Runtime(f"{name}.eab", state=f"{name}-state") as runtime:
    list(runtime.stream(blobs(8, 70)))
Path(f"{name}-state/lock").unlink(missing_ok=True)
with Runtime(f"{name}.eab") as runtime:
    list(runtime.stream(blobs(8, 70)))
    rows = {part: len(learned(runtime)[part]) for part in ("memory/x", "pending/x")}
    confidence = [answer.confidence for answer in runtime.stream(blobs(8, 75)[70:])]
Path(f"{name}.json").write_text(json.dumps({"rows": rows, "confidence": confidence}) + "\n")
