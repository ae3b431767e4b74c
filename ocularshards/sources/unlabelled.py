"""Photos of anyone, for a model in use: one file, or a folder in any arrangement."""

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
from ocularshards.sources.catalog import Catalog, Face, faces_of
from ocularshards.sources.folders import catalog_of, is_labelled, own_table, photo_folder, shows_eyes, with_labels
from ocularshards.sources.photos import list_photos, name_column, named, refuse_unreadable
from ocularshards.tables import names
from ocularshards.tables.landmarks import attach, read_landmarks
from ocularshards.tables.names import is_photo


def read(path: Path, options: LandmarkOptions) -> Catalog:
    """List photos without identities. Without --landmarks, a landmarks.csv beside them or one folder up is used."""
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
    if shows_eyes(faces.column_names, options):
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


def one_face(path: Path | None, landmarks: ArrayLike | None, options: LandmarkOptions) -> tuple[Face, Path | None]:
    """Return the face in one file, or with no `path` in an image of a program's, and the table that it is taken from.

    `landmarks` are x and y of two to five points. Tables apply only to a file that comes without any.
    """
    if path and landmarks is None:
        folder = path.absolute().parent
        if is_labelled(options) or options.landmarks or own_table(folder) or own_table(folder.parent):
            catalog = read(path, options)
            return faces_of(catalog.faces)[0], catalog.landmark_file
    if path:
        refuse_unreadable(path)
    face = Face(path.name if path else "")
    if shows_eyes((), options):
        if landmarks is not None:
            raise OcularshardsError("An image of one eye takes no landmarks.")
        return face._replace(side=options.side or "unknown"), None
    if landmarks is None:
        return face, None
    try:
        values = np.asarray(landmarks, np.float32).ravel().tolist()
    except ValueError, TypeError:
        raise OcularshardsError(f"Landmarks are x and y of 2, 3 or 5 points, not {landmarks!r}.") from None
    if len(values) not in (4, 6, 10):
        raise OcularshardsError(f"Landmarks are x and y of 2, 3 or 5 points, not {len(values)} numbers.")
    return face._replace(landmarks=values + [np.nan] * (len(LANDMARKS) - len(values))), None


def _names_its_neighbours(file: Path, rows: pa.Table) -> bool:
    """Return whether a table names the photos beside it, and so not those of the same names elsewhere."""
    neighbours = {path.stem.lower() for path in file.parent.iterdir() if is_photo(path.name)}
    return not neighbours.isdisjoint(pc.utf8_lower(rows["source"]).to_pylist())
