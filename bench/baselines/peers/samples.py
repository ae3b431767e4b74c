"""What the peers share: the samples of our tars, and the way from samples to a batch.

JPEGs are decoded in the workers by simplejpeg (libjpeg-turbo), straight into the batch and to the same pixels as ours.
Batches cross to the main process as uint8, a quarter of their final size, and are normalised there.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch

from bench.epoch import Batch

Sample = tuple[bytes, int]
# The samples that a shuffle mixes.
SHUFFLE = 12_000


def samples_of(tar: Path | str) -> Iterator[Sample]:
    content = Path(tar).read_bytes()
    for line in Path(tar).with_suffix(".idx").read_text().splitlines()[1:]:
        words = line.split()
        jpeg, label = (content[int(words[at]) : int(words[at]) + int(words[at + 1])] for at in (1, 5))
        yield jpeg, int(label)


def collate(samples: Sequence[Sample], size: int | None) -> Batch:
    jpegs, labels = [jpeg for jpeg, _ in samples], np.array([label for _, label in samples])
    if size is None:
        return jpegs, labels
    images = torch.empty(len(jpegs), size, size, 3, dtype=torch.uint8)
    # Face crops are stored larger, and give their middle.
    margin = (simplejpeg.decode_jpeg_header(jpegs[0])[0] - size + 1) // 2
    for jpeg, pixels in zip(jpegs, images.numpy(), strict=True):
        if margin:
            pixels[:] = simplejpeg.decode_jpeg(jpeg)[margin : margin + size, margin : margin + size]
        else:
            simplejpeg.decode_jpeg(jpeg, buffer=pixels)
    return images, labels


def finished(batches: Iterable[Any], size: int | None) -> Iterator[Batch]:
    """Turn decoded batches into what our loader gives: channels-last float32, and a tensor of labels."""
    # The workers have the cores, and torch's own threads would only spin beside them.
    torch.set_num_threads(1)
    for images, labels in batches:
        if size is None:
            yield images, labels
        else:
            # NumPy converts and subtracts in two thirds of torch's time.
            centred = torch.from_numpy(np.subtract(images.numpy(), 127.5, dtype=np.float32))
            yield centred.mul_(1 / 128).permute(0, 3, 1, 2), torch.as_tensor(labels)
