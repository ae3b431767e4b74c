"""Synthetic eyes in UFPR-Periocular's layout, with open-world lists of the same make-up."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product
from pathlib import Path

import numpy as np

from ocularshards.synthetic.faces import Person, View, as_jpeg, draw

_SESSIONS, _PER_SESSION = 3, 5


def eye_name(subject: int, image: int, letter: str) -> str:
    return f"C{subject:04d}S{image // _PER_SESSION + 1}I{image + 1:02d}{letter}.jpg"


def write_eyes(root: Path, subjects: int, size: int = 224, seed: int = 2) -> None:
    """Write thirty files for each subject. L is the subject's left."""
    (root / "periocularCropped").mkdir(parents=True, exist_ok=True)
    for subject, image in product(range(1, subjects + 1), range(_SESSIONS * _PER_SESSION)):
        rng = np.random.default_rng([seed, subject, image + 1])
        view = View(2 * size, size, size - 0.5, size / 2, size * rng.uniform(0.95, 1.05), rng.normal(0, 0.03), 0)
        strip = draw(Person.of(seed, subject), view, rng)
        for letter, eye in zip("RL", np.hsplit(strip, 2), strict=True):
            (root / "periocularCropped" / eye_name(subject, image, letter)).write_bytes(
                as_jpeg(np.ascontiguousarray(eye), 85)
            )


def write_lists(root: Path, subjects: int) -> None:
    """Write three folds, each testing on a third of the subjects. With 1,122, one has 78,540 and 4,190,670 pairs."""
    folder, images = root / "experimentalProtocol" / "open_world", range(_SESSIONS * _PER_SESSION)
    for fold in (1, 2, 3):
        tested = range(fold, subjects + 1, 3)
        others = [subject for subject in range(1, subjects + 1) if subject not in tested]
        (folder / "test_pairs" / f"fold{fold}").mkdir(parents=True, exist_ok=True)
        for part, (people, shots) in {
            "train": (others, images[:10]),
            "val": (others, images[10:]),
            "test": (tested, images),
        }.items():
            lines = (
                f"{eye_name(*eye)} {2 * (eye[0] - 1) + (eye[2] == 'R')} 3 1 1 6\n"
                for eye in product(people, shots, "LR")
            )
            (folder / f"{part}_fold{fold}.txt").write_text("".join(lines))
        with (folder / "test_pairs" / f"fold{fold}" / "pairs.txt").open("w") as file:
            file.writelines(_pairs(tested, images))


def _pairs(subjects: Sequence[int], images: range) -> Iterator[str]:
    """Yield the lines of a pair file. Each eye is a class, and impostor pairs are images of the same number."""
    eyes = [[eye_name(subject, image, letter) for image in images] for subject in subjects for letter in "LR"]
    for eye in eyes:
        yield from (f"{first} {second} 1\n" for first, second in combinations(eye, 2))
    for eye, other in combinations(eyes, 2):
        yield "".join(f"{first} {second} 0\n" for first, second in zip(eye, other, strict=True))
