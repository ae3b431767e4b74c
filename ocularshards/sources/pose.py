"""VGGFace2-Pose: ten frontal, ten three-quarter and ten profile photos of each subject, told apart by order alone."""

import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.sources.readers import names
from ocularshards.sources.readers.text_tables import TextTable

LIST = "test_posetemp_imglist.txt"
POSES = ("frontal", "three-quarter", "profile")
PER_POSE = 10
THREE_QUARTER_SPACING = 80 / 113
_NAME = r"(?i)(?P<source>n\d{6}/\d+_\d+)$"


def read_list(path: Path) -> pa.Table:
    """Return `source`, `identity`, `pose` and `position` within the pose, in the list's order."""

    def is_name(cell: str) -> bool:
        return bool(re.fullmatch(r"(?i)([^\t,;|]*[/\\])?n\d{6}[/\\]\d+_\d+(\.\w+)?", cell))

    text = TextTable(path, lambda cells: any(map(is_name, cells)), "lines like n000009/0046_01.jpg")
    column = next(number for number, cell in enumerate(text.first) if is_name(cell))
    lines = names.tidy(text.read({"file": column})["file"])
    matches = pc.extract_regex(lines, _NAME)
    if matches.null_count:
        raise OcularshardsError(f"{path}: {lines.filter(matches.is_null())[0].as_py()!r} is not the name of a photo.")
    sources = pc.utf8_lower(pc.struct_field(matches, "source"))
    identities = pc.utf8_slice_codeunits(sources, 0, 7)
    seen = set()
    for identity, group in groupby(identities.to_pylist()):
        if identity in seen:
            raise OcularshardsError(f"{path} has {identity} in two places. Use the list as published.")
        seen.add(identity)
        if (count := len(list(group))) != len(POSES) * PER_POSE:
            raise OcularshardsError(
                f"{path} has {count} lines in a row for {identity}, not 30. A line's place tells its pose, "
                "so none may be added, removed or moved."
            )
    if len(sources) > 60 and len(pc.unique(pc.less(sources[:-1], sources[1:]))) == 1:
        raise OcularshardsError(f"{path} has been sorted. A line's place tells its pose: use the list as published.")
    pose, position = np.divmod(np.arange(len(sources)) % (len(POSES) * PER_POSE), PER_POSE)
    columns = {"pose": pa.array(POSES).take(pose), "position": position.astype(np.int8)}
    return pa.table({"source": sources, "identity": identities, **columns})


def select(faces: pa.Table, listed: pa.Table) -> pa.Table:
    """Return the listed faces, in the list's order."""
    rows = names.find(listed["source"], faces["source"])
    table = faces.drop_columns(["source", "identity"]).take(rows)
    for name in listed.column_names:
        table = table.append_column(name, listed[name])
    pose = np.asarray(listed["pose"])
    status = np.select([pose == "profile", np.asarray(rows.is_null())], [Status.profile, Status.missing_photo])
    table = table.append_column("spacing", pa.array(np.where(pose == "three-quarter", THREE_QUARTER_SPACING, 1)))
    return table.append_column("status", pa.array(status, pa.uint8()))
