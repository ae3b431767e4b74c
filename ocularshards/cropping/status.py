"""What can become of an input photo."""

from enum import IntEnum

MAX_PIXELS = 120_000_000
MAX_SIDE = 20_000
# A picture that is so many times as wide as high is not of one eye.
_STRIP = 1.7


class Status(IntEnum):
    kept = 0
    too_small = 1
    turned_away = 2
    profile = 3
    no_landmarks = 4
    no_face = 5
    not_in_source = 6
    missing_photo = 7
    bad_landmarks = 8
    eyes_swapped = 9
    outside_photo = 10
    unreadable = 11
    corrupt = 12
    too_large = 13
    misfit = 14
    no_label = 15
    # Only for a model in use. A build takes the most central face.
    several_faces = 16


MEANINGS = {
    Status.too_small: "the eyes are too close together",
    Status.turned_away: "the nose is too far to one side",
    Status.profile: "the Pose protocol does not use profiles",
    Status.no_landmarks: "the table has no landmarks for the photo",
    Status.no_label: "--labels or --pattern gives no identity for the photo",
    Status.no_face: "the detector found no face",
    Status.several_faces: "it shows several faces",
    Status.not_in_source: "the table given with --landmarks names a photo that the source lacks",
    Status.missing_photo: "the source's own list names a photo that is not there",
    Status.bad_landmarks: "a landmark is not a number, or the eyes coincide",
    Status.eyes_swapped: "P1 and P2 are swapped: P1 must be the eye on the left of the photo",
    Status.outside_photo: "the eyes lie outside the photo",
    Status.unreadable: "the file cannot be read",
    Status.corrupt: "the file is cut off, damaged or no image",
    Status.too_large: "the photo is past the size limit",
    Status.misfit: "the eyes are not where the table says. Was the photo resized? --detect always finds them",
}
# Filters drop faces on purpose. These reasons mean that something is wrong with the input.
ERRORS = frozenset(status for status in Status if Status.missing_photo <= status <= Status.misfit)


class Rejected(Exception):
    """A photo gives no crops. The `detail` is a sentence about this very photo, where there is one."""

    def __init__(self, status: Status, detail: str = ""):
        super().__init__(status)
        self.status, self.detail = status, detail


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise Rejected(Status.too_large)


def advice_without_face(width: int, height: int) -> str:
    """Return what to do about a picture of this size in which no face is found."""
    if width >= _STRIP * height:
        return "For a strip that shows both eyes, give their places with --landmarks."
    return "An image of one eye needs --format eyes. For any other, give the places of both eyes with --landmarks."
