"""The script that one writes to cut crops: filter by the table, read, warp each eye, and write tars on all cores.

    python build_script.py KIND SOURCE OUT [DETECTOR SIZE PROVIDER]

It prints how many faces it kept, or photos it detected in. It imports nothing of ours, so any Python can run it.
"""

import csv
import io
import math
import multiprocessing
import os
import struct
import subprocess
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

# webdataset would load torch, and the time of that is not the script's fault.
sys.modules["torch"] = None  # type: ignore[assignment]
import webdataset  # noqa: E402

Points = list[float]
# A name, its label, the photo or where it lies, and its landmarks or box.
Job = tuple[str, int, Any, Points]
TEMPLATE = [38.2946, 51.6963, 73.5318, 51.5014, 56.0252, 71.7366]


def passes(points: Points) -> bool:
    x1, y1, x2, y2, x3, y3 = points[:6]
    distance = math.hypot(x2 - x1, y2 - y1)
    along = (x3 - (x1 + x2) / 2) * (x2 - x1) + (y3 - (y1 + y2) / 2) * (y2 - y1)
    return distance >= 50 and abs(along) < 0.4 * distance**2


def views(points: Points) -> list[list[float]]:
    x1, y1, x2, y2 = points[:4]
    a, b = (x2 - x1) / 113, (y2 - y1) / 113
    return [[a, -b, x1 - 56 * (a - b), b, a, y1 - 56 * (b + a)], [-a, -b, x2 + 56 * (a + b), -b, a, y2 + 56 * (b - a)]]


def encoded(pixels: Any) -> bytes:
    if isinstance(pixels, Image.Image):
        pixels.save(buffer := io.BytesIO(), "JPEG", quality=95)
        return buffer.getvalue()
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes()


@cache
def detector() -> Any:
    import onnxruntime
    from insightface.model_zoo.scrfd import SCRFD

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    file, size, provider = sys.argv[4:]
    if provider == "CUDAExecutionProvider":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(file, options, providers=[provider])
    assert provider in session.get_providers()
    model = SCRFD(file, session)
    model.prepare(0, input_size=(int(size),) * 2)
    return model


def crops(kind: str, photo: Any, points: Points) -> list[Any]:
    if kind == "ufpr":
        eye = Image.open(photo).resize((113, 113), Image.Resampling.BICUBIC)
        return [eye.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if photo.endswith("L.jpg") else eye]
    if kind == "pillow":
        image = Image.open(photo)
        shifted = [(a, b, c + (1 - a - b) / 2, d, e, f + (1 - d - e) / 2) for a, b, c, d, e, f in views(points)]
        return [image.transform((113, 113), Image.Transform.AFFINE, view, Image.Resampling.BICUBIC) for view in shifted]
    pixels: Any = cv2.imread(photo) if isinstance(photo, str) else cv2.imdecode(np.frombuffer(photo, np.uint8), 1)
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    if kind == "face":
        x, y, w, h = points
        zoom = 1.3 * min(w, h) / 129
        view = np.array([[zoom, 0, x - 0.15 * w], [0, zoom, y - 0.15 * h]])
        return [cv2.warpAffine(pixels, view, (round(1.3 * w / zoom), round(1.3 * h / zoom)), flags=flags)]
    if kind == "detect":
        _, found = detector().detect(pixels, max_num=1)
        if not len(found) or not passes(points := found[0].ravel().tolist()):
            return []
    return [cv2.warpAffine(pixels, np.reshape(view, (2, 3)), (113, 113), flags=flags) for view in views(points)]


def write_shard(kind: str, out: Path, task: tuple[int, Any]) -> int:
    cv2.setNumThreads(0)
    number, jobs = task
    kept = 0
    with webdataset.TarWriter(str(out / f"{number:05d}.tar"), encoder=False) as tar:
        for name, label, photo, points in (
            samples(jobs) if kind == "tars" else records(*jobs) if kind == "ms1m" else jobs
        ):
            cut = crops(kind, photo, points)
            for side, pixels in enumerate(cut):
                tar.write({"__key__": f"{name}_{side}", "jpg": encoded(pixels), "cls": b"%d" % label})
            kept += bool(cut) or kind == "detect"
    return kept


def samples(tar: Path) -> Iterator[Job]:
    for sample in webdataset.WebDataset(str(tar), shardshuffle=False):
        yield sample["__key__"], int(sample["cls"]), sample["jpg"], TEMPLATE


def records(path: Path, offsets: list[int]) -> Iterator[Job]:
    with path.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            _, length, flag, label = struct.unpack("<IIIf16x", file.read(32))
            if not flag:
                yield str(offset), int(label), file.read(length - 24), TEMPLATE


def tasks(kind: str, source: Path) -> list[Any]:
    if kind == "tars":
        return sorted(source.glob("*.tar"))
    jobs: list[Any]
    if kind == "ms1m":
        jobs = [int(line.split()[1]) for line in (source / "train.idx").read_text().splitlines()]
    elif kind == "ufpr":
        jobs = [(path.stem, int(path.stem[1:5]), str(path), []) for path in (source / "periocularCropped").iterdir()]
    else:
        with (source / f"bb_landmark/loose_{'bb' if kind == 'face' else 'landmark'}_train.csv").open() as file:
            rows = [(name, list(map(float, values))) for name, *values in list(csv.reader(file))[1:]]
        jobs = [
            (name, int(name[1:7]), f"{source}/train/{name}.jpg", points)
            for name, points in rows
            if kind in ("face", "detect") or passes(points)
        ]
    parts = [jobs[start : start + 256] for start in range(0, len(jobs), 256)]
    return [(source / "train.rec", part) for part in parts] if kind == "ms1m" else parts


def main() -> None:
    kind, source, out = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    out.mkdir()
    if kind == "archive":
        for archive in source.glob("*.tar.gz"):
            subprocess.run(["tar", "-xzf", archive, "-C", out], check=True)
        kind, source = "opencv", out
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        print(sum(pool.imap_unordered(partial(write_shard, kind, out), enumerate(tasks(kind, source)))))


if __name__ == "__main__":
    main()
