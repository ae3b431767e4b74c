"""Photos of anyone, for a model in use: one file, or a folder in any arrangement."""

from itertools import zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from ocularshards.base.files import local_path
from ocularshards.base.progress import log
from ocularshards.cropping.geometry import LANDMARKS
from ocularshards.errors import OcularshardsError
from ocularshards.options import LandmarkOptions
from ocularshards.sources.catalog import Catalog
from ocularshards.sources.folders import catalog_of, is_labelled, own_table, photo_folder, shows_eyes, with_labels
from ocularshards.sources.photos import list_photos, name_column, named, refuse_unreadable
from ocularshards.tables import names
from ocularshards.tables.landmarks import attach, read_landmarks
from ocularshards.tables.names import is_photo


def read(path: Path, options: LandmarkOptions) -> Catalog:
    """Without --landmarks, a landmarks.csv beside the photos or one folder up is used for those that it names."""
    if not path.exists():
        raise OcularshardsError(f"{path} does not exist.")
    refuse_unreadable(path)
    path = photo_folder(path, options) if path.is_dir() else path
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    if path.is_dir():
        faces = list_photos(path)
    else:
        files = pa.chunked_array([name_column([path.name], folder)])
        faces = named(files, {"file": files}, folder)
    if is_labelled(options):
        # A pattern may look at the folders of a single file too.
        paths = None if path.is_dir() else [path.as_posix()]
        faces = with_labels(faces, options, paths, need_identities=False)
    if shows_eyes(faces, options):
        return catalog_of("photos", folder, faces, options)
    faces = faces.select(["source", "file", "identity"])
    given = (
        [local_path(options.landmarks)] if options.landmarks else filter(None, map(own_table, (folder, folder.parent)))
    )
    for file in given:
        table = read_landmarks(file)
        # The table may name the photos with their folder in front. A row with another folder is another person's.
        prefixed = faces.set_column(0, "source", pc.binary_join_element_wise(folder.name, faces["source"], "/"))
        bare = table.filter(pc.invert(pc.match_substring(table["source"], "/")))
        flat = not pc.all(pc.match_substring(faces["source"], "/")).as_py()
        readings = [(prefixed, table)]
        if file.parent.samefile(folder) or (options.landmarks and not _names_its_neighbours(file, bare)):
            readings.append((faces, bare if flat else table))
        for photos, rows in readings:
            if names.find(rows["source"], photos["source"]).drop_null():
                log.info("The landmarks of %s are from %s.", path, file)
                located = attach(photos, rows, file, None).set_column(0, "source", faces["source"])
                return Catalog("photos", folder, located, landmark_file=file)
    if options.landmarks and options.detect in (None, "never"):
        raise OcularshardsError(f"{options.landmarks} has no row for {path}. Add one, or pass --detect missing.")
    return Catalog("photos", folder, faces)


def of_one_image(path: Path | None, landmarks: ArrayLike | None, options: LandmarkOptions) -> Catalog:
    """An image that a program hands over, with x and y of two to five of its landmarks. No table applies to it."""
    if path:
        refuse_unreadable(path)
    name, folder = (path.name, path.absolute().parent) if path else ("", Path())
    faces = pa.table({"source": [""], "file": name_column([name], folder), "identity": [""]})
    if shows_eyes(faces, options):
        if landmarks is not None:
            raise OcularshardsError("An image of one eye takes no landmarks.")
        return catalog_of("photos", folder, faces, options)
    if landmarks is not None:
        try:
            values = np.asarray(landmarks, np.float32).ravel()
        except ValueError, TypeError:
            raise OcularshardsError(f"Landmarks are x and y of 2, 3 or 5 points, not {landmarks!r}.") from None
        if len(values) not in (4, 6, 10):
            raise OcularshardsError(f"Landmarks are x and y of 2, 3 or 5 points, not {len(values)} numbers.")
        for column, value in zip_longest(LANDMARKS, values, fillvalue=np.nan):
            faces = faces.append_column(column, pa.array([value], pa.float32()))
    return Catalog("photos", folder, faces)


def _names_its_neighbours(file: Path, rows: pa.Table) -> bool:
    """Then its names without a folder mean those, and not photos of the same names elsewhere."""
    neighbours = {path.stem.lower() for path in file.parent.iterdir() if is_photo(path.name)}
    return not neighbours.isdisjoint(pc.utf8_lower(rows["source"]).to_pylist())
