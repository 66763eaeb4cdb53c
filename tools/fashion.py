"""Write Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as class folders, from Debian's dataset-fashion-mnist.

`train` and `validation` are clean. `clean`, `poisson` and `blur` hold the same test images, as three sites.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
PHOTONS = 3
BACKGROUND_PHOTONS = 0.5
BLUR_RADIUS = 1.5


def load(folder: Path, part: str, classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = np.frombuffer(gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    wanted = np.isin(labels, [CLASSES.index(name) for name in classes])
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)[wanted], labels[wanted]


def write(folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / CLASSES[label] / f"{index}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--train", type=int, default=12_000, help="training images")
    parser.add_argument("--test", type=int, default=4_000, help="images for each site")
    parser.add_argument("--classes", nargs="+", choices=CLASSES, default=CLASSES)
    args = parser.parse_args()
    images, labels = load(args.data, "train", args.classes)
    write(args.out / "train", images[:-2000][: args.train], labels[:-2000][: args.train])
    write(args.out / "validation", images[-2000:], labels[-2000:])
    images, labels = (part[: args.test] for part in load(args.data, "t10k", args.classes))
    counts = np.random.default_rng(0).poisson(images / 255 * PHOTONS + BACKGROUND_PHOTONS)
    blurred = [Image.fromarray(image).filter(ImageFilter.GaussianBlur(BLUR_RADIUS)) for image in images]
    write(args.out / "clean", images, labels)
    write(args.out / "poisson", np.minimum(counts / PHOTONS * 255, 255).astype(np.uint8), labels)
    write(args.out / "blur", np.stack([np.asarray(image) for image in blurred]), labels)


if __name__ == "__main__":
    main()
