"""Kill a run over a watched folder at random moments, and check that nothing is lost or torn.

python tools/kills.py model.eab images/ --kills 200
"""

import argparse
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from edge_adapt import Runtime, files

BACKLOG = 200


def recorded(out: Path) -> list[str]:
    """The id of every record. A torn line raises."""
    return [json.loads(line)["id"] for line in out.read_text().splitlines()] if out.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--kills", type=int, default=200)
    args = parser.parse_args()
    rng, images = random.Random(0), itertools.cycle(files.images_in(args.images))
    with tempfile.TemporaryDirectory() as scratch:
        inbox, state, out = (Path(scratch, name) for name in ("inbox", "state", "out.jsonl"))
        inbox.mkdir()
        # Saving after every micro-batch puts most kills in the middle of a save.
        words = ["run", args.bundle, inbox, "--watch", "--state", state, "--save-every", "0.0001", "--out", out]
        command = [sys.executable, "-m", "edge_adapt", *words, "--engine", "onnx", "--name", "inbox"]
        sent: set[str] = set()
        learned = mid_save = 0
        for kill in range(args.kills + 1):
            for image in itertools.islice(images, BACKLOG - len(sent - set(recorded(out)))):
                sent.add(str(shutil.copy(image, inbox / f"{len(sent)}{image.suffix}")))
            size = out.stat().st_size if out.exists() else 0
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
                if kill == args.kills:
                    while process.poll() is None and sent - set(recorded(out)):
                        time.sleep(0.5)
                # One kill in ten comes during start-up, and the rest while frames are being answered.
                while (
                    kill % 10
                    and process.poll() is None
                    and (not out.exists() or out.stat().st_size == size)
                    and kill < args.kills
                ):
                    time.sleep(0.002)
                time.sleep(rng.uniform(0, 0.05 if kill % 10 else 0.4))
                if process.poll() is not None:
                    raise SystemExit(f"the run after kill {kill} ended by itself")
                process.kill()
            mid_save += any(state.glob(".*.partial"))
            with Runtime(args.bundle, engine="onnx", state=state) as runtime:
                runtime.add_source("inbox")
                before, learned = learned, runtime._sources["inbox"].adapter.frames
            if learned < before or any(state.glob("*.damaged-*")):
                raise SystemExit(f"kill {kill + 1} damaged the state")
        found = recorded(out)
    lost, twice = len(sent - set(found)), len(found) - len(set(found))
    print(f"{args.kills} kills, {mid_save} during a save: {len(sent)} frames, {lost} lost, {twice} recorded twice")
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
