"""Images that show one eye each, in any shape."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.options import LandmarkOptions
from ocularshards.sources.catalog import Catalog


def catalog_of(dataset: str, root: Path, images: pa.Table, options: LandmarkOptions) -> Catalog:
    """`images` may have `side` as a word or a letter, and `face` as a name that the two eyes of one photo share."""
    if options.side and "side" in images.column_names:
        raise OcularshardsError("--side is for images whose labels give no side.")
    written = images["side"] if "side" in images.column_names else pa.repeat(options.side or "", len(images))
    sides = _sides(written, images, options)
    # An image with no name for its face is a face of its own.
    faces = images["source"]
    if "face" in images.column_names:
        named = pc.binary_join_element_wise(images["identity"], images["face"], "\0")
        faces = pc.if_else(pc.equal(images["face"], ""), faces, named)
    numbers = np.asarray(pc.rank(faces, tiebreaker="dense"), np.int32) - 1
    images = images.drop_columns([name for name in ("side", "face") if name in images.column_names])
    images = images.append_column("side", sides).append_column("face", pa.array(numbers))
    # The eyes of a face are neighbours in a set's index.
    images = images.take(np.argsort(numbers, kind="stable"))
    _refuse_doubles(images)
    return Catalog(dataset, root, images, content="eyes")


def _sides(written: pa.Array, images: pa.Table, options: LandmarkOptions) -> pa.Array:
    left, right = ("l", "r") if options.left_letter == "L" else ("r", "l")
    meanings = {"left": "left", "right": "right", left: "left", right: "right", "": "unknown", "unknown": "unknown"}
    places = pc.index_in(pc.utf8_lower(written), pa.array(meanings.keys(), pa.string()))
    if places.null_count:
        row = pc.index(places.is_null(), True).as_py()
        raise OcularshardsError(
            f"The side of {images['source'][row].as_py()} is {written[row].as_py()!r}, not left, right, L, R or empty."
        )
    return pa.array(meanings.values(), pa.string()).take(places)


def _refuse_doubles(images: pa.Table) -> None:
    places = 2 * np.asarray(images["face"]) + np.asarray(pc.equal(images["side"], "right"))
    doubled = np.flatnonzero(np.bincount(places)[places] > 1)
    if len(doubled):
        first, second = images["source"].take(np.flatnonzero(places == places[doubled[0]])[:2]).to_pylist()
        raise OcularshardsError(f"{first} and {second} have the same face, and are not its left eye and its right.")
