"""Face detection networks: insightface's kind (SCRFD) and RetinaFace. Points are complex numbers, x + yi."""

import hashlib
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import compress, cycle, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from ocularshards.cropping.batching import CLOSE_UP, COARSE, FAINTEST, Candidates, Shape
from ocularshards.cropping.jpeg import Pixels
from ocularshards.errors import OcularshardsError, one_line
from ocularshards.hardware.onnx import open_session
from ocularshards.hardware.onnx_files import (
    ImageInput,
    Normalisation,
    batches,
    cached,
    image_input,
    normalisation_left,
    taking_rgbx,
    whole_checksum,
)

Floats = NDArray[np.float32]
Points = NDArray[np.complex64]
# For each level of a network, its stride, and the unit of the regressed offsets for each anchor at a place.
Levels = tuple[tuple[int, tuple[int, ...]], ...]
# The most pixels in one batch. On a CPU, its feature maps are to stay in the cache.
_CPU_PIXELS, _GPU_PIXELS = 50_000, 4_000_000
_SCRFD_LEVELS: tuple[Levels, ...] = (
    tuple((stride, (stride, stride)) for stride in (8, 16, 32)),
    tuple((stride, (stride,)) for stride in (8, 16, 32, 64, 128)),
)
_RETINAFACE_LEVELS: Levels = ((8, (16, 32)), (16, (64, 128)), (32, (256, 512)))
# The channels of RGBX that each takes, and how they are normalised.
_SCRFD_INPUT = (0, 1, 2), Normalisation((127.5,), 128)
_RETINAFACE_INPUT = (2, 1, 0), Normalisation((104, 117, 123), 1)


class _Form(NamedTuple):
    """How a file is run as a detector."""

    input: ImageInput
    # Set where the graph does some or all of the normalising.
    normalisation: Normalisation | None
    # The names of the scores, the boxes and the landmarks. SCRFD has them for each of its `levels`.
    outputs: tuple[str, ...]
    levels: Levels = ()
    fixed_shape: Shape | None = None
    step: int = 16


class Network:
    """A detector's ONNX file, which runs on the calling thread, or on the GPU numbered `gpu`."""

    def __init__(self, path: Path, gpu: int | None = None):
        self._path, self._gpu, self._checksum = path, gpu, whole_checksum(path, _quick_checksum)
        self._sessions: dict[Any, Any] = {}
        self._form = cached(self._checksum, _Form, self._examine)
        self.fixed_shape, self.step = self._form.fixed_shape, self._form.step
        self.is_discerning = bool(self._form.levels)

    def __call__(self, inputs: Sequence[Pixels], *, large: bool) -> list[Candidates]:
        height, width, _ = inputs[0].shape
        shape = (height, width) if (height, width) in (COARSE, CLOSE_UP) else None
        # Without the levels of SCRFD that are for faces too small or too large for this input.
        names, levels = self._form.outputs, self._form.levels
        wanted = [(stride > 8 or not large) and (shape is None or 4 * stride < max(shape)) for stride, _ in levels]
        if levels:
            names, levels = tuple(compress(names, cycle(wanted))), tuple(compress(levels, wanted))
        form, parts = self._form._replace(outputs=names), []
        most = max(1, (_CPU_PIXELS if self._gpu is None else _GPU_PIXELS) // (height * width))
        if form.input.batch > 1 or len(inputs) == 1 or not self._takes_batches:
            most = max(1, form.input.batch)
        for start in range(0, len(inputs), most):
            batch = list(inputs[start : start + most])
            count = len(batch)
            if self._gpu is not None and form.input.batch <= 1:
                # cuDNN makes a new plan for each size of batch.
                batch += [batch[0]] * (2 ** (count - 1).bit_length() - count)
            parts.append([each[:count] for each in self._run(form, np.stack(batch), shape, self._gpu)])
        outputs = [np.concatenate(each) for each in zip(*parts, strict=True)]
        return _scrfd(outputs, height, width, levels) if levels else _retinaface(outputs, height, width)

    def _run(self, form: _Form, pixels: Pixels, shape: Shape | None, gpu: int | None) -> list[Floats]:
        """Return each output as images × anchors × values. A `shape` gets a session of its own, which is faster."""
        if (key := (form, shape, gpu)) not in self._sessions:
            channels, usual = _SCRFD_INPUT if form.levels else _RETINAFACE_INPUT
            edit = form.input, channels, form.normalisation or usual, form.outputs
            graph = cached(f"{self._checksum} {edit}", bytes, lambda: taking_rgbx(self._path, *edit))
            sizes = dict(zip(("height", "width"), shape or (), strict=False))
            session = open_session(self._path, gpu, graph, sizes)
            self._sessions[key] = session, session.get_inputs()[0].name
        session, name = self._sessions[key]
        # A graph for one image often takes more, but one for several takes no other number.
        ((batch, count),) = batches(pixels, max(form.input.batch, len(pixels)))
        outputs = [np.asarray(each, np.float32) for each in session.run(None, {name: batch})]
        return [each.reshape(len(batch), -1, each.shape[-1])[:count] if each.ndim > 1 else each for each in outputs]

    def _examine(self) -> _Form:
        """Find out by running it, on the CPU, where a failure leaves nothing behind."""
        refusal = f"{self._path} is not a SCRFD or RetinaFace detector with five landmarks"
        session = open_session(self._path, None)
        given = image_input(session, refusal)
        names = tuple(output.name for output in session.get_outputs())
        whole = _Form(given, normalisation_left(self._path, given), names)

        def attempt(height: int, width: int) -> _Form | str:
            try:
                outputs = self._run(whole, np.zeros((1, height, width, 4), np.uint8), None, None)
            except Exception as error:  # ONNX Runtime's errors share no narrower base.
                return f"it fails on a picture of {width} × {height} ({one_line(error)})"
            shapes = [each.shape[1:] for each in outputs]
            for levels in (*_SCRFD_LEVELS, ()):
                if set(wanted := _output_shapes(levels, height, width)) <= set(shapes):
                    return whole._replace(outputs=tuple(names[shapes.index(each)] for each in wanted), levels=levels)
            return f"its {len(names)} output(s) are not a score, a box and landmarks for each anchor"

        # Most graphs only declare an input size, and run at any.
        form, fixed_shape = attempt(64, 96), None
        if isinstance(form, str) and given.height and given.width:
            form = attempt(*(fixed_shape := (given.height, given.width)))
        if isinstance(form, str):
            raise OcularshardsError(f"{refusal}: {form}.")
        # A graph that doubles its coarser levels needs them whole.
        return form._replace(fixed_shape=fixed_shape, step=16 if attempt(48, 80) == form else 32)

    @cached_property
    def _takes_batches(self) -> bool:
        """Return whether the graph takes two inputs. Some exporters fix a batch of one, which fails or mixes them."""
        pixels = np.random.default_rng(0).integers(256, size=(2, *(self.fixed_shape or (64, 96)), 4), dtype=np.uint8)
        try:
            outputs = [self._run(self._form, part, None, None) for part in (pixels, pixels[:1], pixels[1:])]
            return all(
                np.allclose(both, np.concatenate(apart), atol=1e-4) for both, *apart in zip(*outputs, strict=True)
            )
        except Exception:  # ONNX Runtime's errors share no narrower base.
            return False


def _quick_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _output_shapes(levels: Levels, height: int, width: int) -> list[tuple[int, int]]:
    """Return the anchors and the values in each output of SCRFD with these levels, or with none, of RetinaFace."""
    if not levels:
        return [(len(_anchors(height, width, _RETINAFACE_LEVELS, 0.5)[0]), values) for values in (2, 4, 10)]
    return [(len(_anchors(height, width, (level,), 0)[0]), values) for values in (1, 4, 10) for level in levels]


def _scrfd(outputs: list[Floats], height: int, width: int, levels: Levels) -> list[Candidates]:
    count = len(levels)
    scores, sides, points = (np.concatenate(outputs[at : at + count], axis=1) for at in range(0, 3 * count, count))
    found, origins, units = _confident(scores[..., 0], *_anchors(height, width, levels, 0))
    # The distances to the left and top, and to the right and bottom.
    before, after = sides[found].view(np.complex64).T * units
    landmarks = points[found].view(np.complex64).T * units + origins
    return _by_image(found, scores[..., 0], (before + after).imag, origins + (after - before) / 2, landmarks)


def _retinaface(outputs: list[Floats], height: int, width: int) -> list[Candidates]:
    scores, boxes, points = outputs
    if abs(scores[0, 0].sum() - 1) > 5e-3:  # Exported without its softmax.
        scores = np.exp(scores - np.logaddexp(scores[..., :1], scores[..., 1:]))
    found, origins, units = _confident(scores[..., 1], *_anchors(height, width, _RETINAFACE_LEVELS, 0.5))
    shifts, growths = boxes[found].view(np.complex64).T
    landmarks = points[found].view(np.complex64).T * units * 0.1 + origins
    heights, centres = np.exp(growths.imag * 0.2) * units, origins + shifts * units * 0.1
    return _by_image(found, scores[..., 1], heights, centres, landmarks)


def _confident(scores: Floats, origins: Points, units: Floats) -> tuple[tuple[NDArray[np.intp], ...], Points, Floats]:
    """Return the image and the anchor of each candidate, and that anchor's place and unit."""
    assert scores.shape[1] == len(origins)
    found = (scores >= FAINTEST).nonzero()
    return found, origins[found[1]], units[found[1]]


def _by_image(
    found: tuple[NDArray[np.intp], ...], scores: Floats, heights: Floats, centres: Points, landmarks: Points
) -> list[Candidates]:
    places, confident = np.column_stack([heights, centres, landmarks.T]), scores[found]
    starts = np.searchsorted(found[0], np.arange(len(scores) + 1)).tolist()
    return [Candidates(confident[start:stop], places[start:stop]) for start, stop in pairwise(starts)]


@cache
def _anchors(height: int, width: int, levels: Levels, offset: float) -> tuple[Points, Floats]:
    """Return the anchors' places and units, in the order of the network's outputs."""
    anchors = [
        (complex(column + offset, row + offset) * stride, unit)
        for stride, units in levels
        for row in range(-(-height // stride))
        for column in range(-(-width // stride))
        for unit in units
    ]
    origins, units = zip(*anchors, strict=True)
    return np.array(origins, np.complex64), np.array(units, np.float32)
