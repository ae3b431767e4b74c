"""Building, as whole commands, beside the scripts that one would write.

Rates count the photos that give crops; when detecting, all photos, because detectors disagree on which those are.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from bench import inputs, listing
from bench.quality import median_psnr
from bench.timing import OURS, Contender, Race, Settings, race
from ocularshards import ShardSet, info

_SCRIPT = Path(__file__).parent / "baselines" / "build_script.py"
_TEMPLATE = ("--detect", "never")


class _Builds:
    """Each build gets a new folder. They are removed after the race, so that deleting is not timed."""

    def __init__(self, settings: Settings, source: Path, outputs: Path):
        self._settings, self._source, self._outputs = settings, source, outputs
        self.latest = outputs

    def _run(self, *command: object, folder: Path | None = None) -> str:
        done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    def settle(self) -> None:
        """Every run starts alike: with the input and both sides' libraries in the page cache, and nothing to write."""
        for path in filter(Path.is_file, self._source.rglob("*")):
            path.read_bytes()
        self._run(sys.executable, "-c", "import ocularshards.building.run, bench.baselines.build_script")
        os.sync()

    def _fresh(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._outputs)) / "set"

    def ours(self, *options: object, part: str = "", checkout: Path | None = None) -> Contender:
        def run() -> float:
            source, out = (self._source / part).absolute(), self._fresh().absolute()
            self._run(sys.executable, "-m", "ocularshards", "build", source, out, *options, folder=checkout)
            if checkout is None:
                self.latest = out
            facts = info(out)
            return float(facts["inputs"] - (0 if "always" in options else sum(facts["rejected"].values())))

        return run

    def script(self, kind: str, *options: object, simd: bool = False) -> Contender:
        python = self._settings.simd_python if simd else sys.executable
        return (
            (lambda: float(self._run(python, _SCRIPT, kind, self._source, self._fresh(), *options).split()[-1]))
            if python
            else "no --simd-python was given"
        )

    def eyes(self) -> dict[str, Contender]:
        pillows = {"Pillow script": self.script("pillow"), "Pillow-SIMD script": self.script("pillow", simd=True)}
        earlier = {"earlier version": self.ours(checkout=self._settings.earlier)} if self._settings.earlier else {}
        return {OURS: self.ours(), "OpenCV script": self.script("opencv"), **earlier, **pillows}

    def eyes_cut_out(self) -> dict[str, Contender]:
        pillows = {"Pillow script": self.script("ufpr"), "Pillow-SIMD script": self.script("ufpr", simd=True)}
        return {OURS: self.ours(), **pillows}

    def detecting(self, *, hinted: bool) -> dict[str, Contender]:
        if self._settings.detector is None:
            return {OURS: "no --detector was given"}
        from ocularshards.cropping.detector.search import SIDE
        from ocularshards.hardware.onnx import usable_gpus

        model = _any_size(self._settings.detector, self._outputs / "detector.onnx")
        installed = importlib.util.find_spec("insightface")
        providers = {"": "CPUExecutionProvider"}
        if usable_gpus("auto")[0]:
            providers[" on the GPU"] = "CUDAExecutionProvider"
        theirs = {
            f"insightface at {size} px{place}": self.script("detect", model, size, provider)
            if installed
            else "insightface is not installed"
            for size in ((SIDE,) if hinted else (640, SIDE))
            for place, provider in providers.items()
        }
        options = ("--detect", "always", "--detector", model)
        # Read as plain folders, the photos have no table.
        ours = self.ours(*options) if hinted else self.ours(*options, "--format", "folders", part="train")
        return {OURS: ours, **theirs}


def _any_size(source: Path, path: Path) -> Path:
    """insightface keeps to the size that a file declares."""
    import onnx

    model = onnx.load(source)
    dimensions = [
        *model.graph.input[0].type.tensor_type.shape.dim[2:],
        *(out.type.tensor_type.shape.dim[-2] for out in model.graph.output),
    ]
    for number, dimension in enumerate(dimensions):
        dimension.dim_param = f"free{number}"
    onnx.save(model, path)
    return path


def races(settings: Settings) -> Iterator[Race]:
    scratch, count = settings.scratch, settings.count

    @cache
    def vggface2(total: int) -> Path:
        return inputs.repeated(
            settings.photos or inputs.synthetic_photos(scratch / "synthetic", 50, 20, 44),
            scratch / f"vggface2-{total}",
            total,
        )

    def large() -> Path:
        return inputs.repeated(
            inputs.synthetic_photos(scratch / "synthetic-large", 10, 10, 220), scratch / "large", count // 15
        )

    def against(kind: str, *options: str) -> Callable[[_Builds], dict[str, Contender]]:
        return lambda builds: {OURS: builds.ours(*options), "OpenCV script": builds.script(kind)}

    cases: dict[str, tuple[Callable[[], Path], Callable[[_Builds], dict[str, Contender]]]] = {
        "VGGFace2 folder": (lambda: vggface2(count), _Builds.eyes),
        "large synthetic photos": (large, _Builds.eyes),
        "VGGFace2 .tar.gz": (lambda: inputs.as_downloads(vggface2(count), scratch / "downloads"), against("archive")),
        "face crops": (lambda: inputs.with_boxes(vggface2(count // 2)), against("face", "--crop", "face")),
        "detecting": (lambda: vggface2(count // 5), partial(_Builds.detecting, hinted=False)),
        "detecting near given landmarks": (lambda: vggface2(count // 5), partial(_Builds.detecting, hinted=True)),
        "synthetic MS1M RecordIO": (lambda: inputs.ms1m_records(scratch / "ms1m", count), against("ms1m", *_TEMPLATE)),
        "synthetic MS1M tars": (lambda: inputs.ms1m_tars(scratch / "tars", count), against("tars", *_TEMPLATE)),
        "synthetic UFPR": (lambda: inputs.ufpr_eyes(scratch / "ufpr", count // 30), _Builds.eyes_cut_out),
    }
    for case, (make_source, contenders) in cases.items():
        if settings.wants(case):
            source = make_source()
            with tempfile.TemporaryDirectory(dir=scratch) as outputs:
                builds = _Builds(settings, source, Path(outputs))
                result = race(
                    "build", case, "photos/s", contenders(builds), settings.repeats, warm_up=False, before=builds.settle
                )
                if contenders is _Builds.eyes:
                    result.facts["median PSNR (dB)"] = round(median_psnr(ShardSet(builds.latest), source / "train"), 1)
            yield result
    yield from listing.races(settings)
