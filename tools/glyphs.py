"""Write a data set with 1,000 classes: Chinese characters, drawn in the fonts that Debian packages.

    apt install fonts-noto-cjk fonts-noto-cjk-extra fonts-wqy-zenhei fonts-arphic-ukai fonts-lxgw-wenkai

`train` and `validation` are in print typefaces. `site` is in brush typefaces, grey on grey.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE = 32
PRINT = ("NotoSansCJK-*.ttc", "NotoSerifCJK-*.ttc", "wqy-zenhei.ttc")
BRUSH = ("ukai.ttc", "LXGWWenKai-*.ttf")


def characters(count: int) -> list[str]:
    """Evenly spread over the common characters of GB 2312, which all of these fonts have."""
    common = [bytes(code).decode("gb2312") for code in itertools.product(range(0xB0, 0xD7), range(0xA1, 0xFF))]
    return [common[index] for index in np.linspace(0, len(common) - 1, count, dtype=int)]


def write(folder: Path, names: list[str], fonts: list[Path], paper: int, ink: int, rng: np.random.Generator) -> None:
    """One image of each character for each entry of `fonts`, a little off centre and turned."""
    for number, path in enumerate(fonts):
        font = ImageFont.truetype(path, 1.6 * SIDE)
        for name in names:
            image = Image.new("L", (2 * SIDE, 2 * SIDE), paper)
            ImageDraw.Draw(image).text(tuple(SIDE + rng.uniform(-3, 3, 2)), name, ink, font, anchor="mm")
            (folder / name).mkdir(parents=True, exist_ok=True)
            turned = image.rotate(rng.uniform(-6, 6), Image.Resampling.BILINEAR, fillcolor=paper)
            turned.reduce(2).save(folder / name / f"{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fonts", type=Path, default=Path("/usr/share/fonts"))
    parser.add_argument("--classes", type=int, default=1000)
    args = parser.parse_args()
    printed, brushed = (sorted(p for name in kind for p in args.fonts.rglob(name)) for kind in (PRINT, BRUSH))
    if not printed or not brushed:
        raise SystemExit(f"{args.fonts} lacks the fonts that --help names")
    names, rng = characters(args.classes), np.random.default_rng(0)
    write(args.out / "train", names, printed, 255, 0, rng)
    write(args.out / "validation", names, printed[::8], 255, 0, rng)
    write(args.out / "site", names, brushed, 200, 60, rng)


if __name__ == "__main__":
    main()
