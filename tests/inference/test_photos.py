"""Photos that give no crops, among many and alone."""

import pytest
from PIL import Image

from ocularshards import LandmarkOptions, OcularshardsError
from ocularshards.building.checks import cropper_for
from ocularshards.building.plan import make_plan
from ocularshards.building.workers import InProcess
from ocularshards.inference.photos import PhotoCropper, as_trained, crops_of
from ocularshards.shards.format import Geometry
from ocularshards.sources import unlabelled


@pytest.mark.parametrize(
    ("several_faces", "crowded"), [("take", set()), ("refuse if in doubt", {"2"}), ("refuse", {"2", "3"})]
)
def test_many_photos_and_one_are_refused_alike_for_several_faces(photos, retinaface, tmp_path, several_faces, crowded):
    portraits = [Image.open(path).resize((300, 300)) for path in sorted(photos.glob("test/*/0001_01.jpg"))]
    for count in range(4):
        group = Image.new("RGB", (300 * max(count, 1), 300), "white")
        for at, portrait in enumerate(portraits[:count]):
            group.paste(portrait, (300 * at, 0))
        group.save(tmp_path / f"{count}.jpg")
    options = as_trained(Geometry("eyes", 33, 33), LandmarkOptions(detector=retinaface))
    catalog, refused = unlabelled.read(tmp_path, options), {}
    cropper = cropper_for(catalog, options, InProcess())
    plan = make_plan(catalog, cropper.options)
    crops = crops_of(plan, cropper, InProcess(), tmp_path, several_faces=several_faces, refused=refused.__setitem__)
    assert {crop.source for crop in crops} == {"1", "2", "3"} - crowded
    assert "found no face" in refused.pop("0") and refused.keys() == crowded
    for name, reason in refused.items():
        with pytest.raises(OcularshardsError, match="several faces") as refusal:
            PhotoCropper(options, several_faces).jpegs_of(tmp_path / f"{name}.jpg")
        assert str(refusal.value).endswith(f"{name}.jpg: {reason}")
