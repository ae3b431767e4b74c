"""The memory that the layers of a network share, so that one launch casts all weights and one zeroes all sums."""

import torch
from torch import Tensor, nn

from ocularshards.kernels.checks import COMPUTE_TYPES, require

# Each accumulator starts at a multiple of so many values, which is 128 bytes.
_ALIGNMENT = 32


class Workspace:
    """What all passes over one network share.

    Args:
        network: On the device where it will stay.
        dtype: The compute type.

    Attributes:
        weights: Each dense convolution's weights in the compute type, N × KH × KW × C, as of the last `begin_pass`.
    """

    def __init__(self, network: nn.Module, dtype: torch.dtype):
        require(dtype in COMPUTE_TYPES, "bfloat16, float16 or float32 to compute in", dtype)
        convs = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
        dense_convs = [conv for conv in convs if conv.groups == 1]
        require(bool(dense_convs), "a network with a dense convolution", "none")
        self.dtype = dtype
        self._accumulator_size = sum(map(_accumulator_size, convs))
        self._masters = [conv.weight.detach() for conv in dense_convs]
        self._copies = [torch.empty_like(weights, dtype=dtype) for weights in self._masters]
        self.weights = {conv: copy.permute(0, 2, 3, 1) for conv, copy in zip(dense_convs, self._copies, strict=True)}

    def begin_pass(self) -> Accumulators:
        """Cast the weights as they are now, and give the pass its zeros."""
        # The public torch.foreach is newer than the last torch for CUDA 12.
        torch._foreach_copy_(self._copies, self._masters)
        return Accumulators(self._masters[0].new_zeros(self._accumulator_size))

    def check_unmoved(self) -> None:
        """Check that the layers still have the weights that `begin_pass` reads."""
        for conv, master in zip(self.weights, self._masters, strict=True):
            unmoved = conv.weight.data_ptr() == master.data_ptr()
            require(unmoved, "the weights to stay where they were at the start", f"moved or replaced ones in {conv}")


class Accumulators:
    """One tensor of `zeros`, which is handed out in pieces."""

    def __init__(self, zeros: Tensor):
        self._zeros = zeros
        self._used = 0

    def take(self, count: int, shape: tuple[int, ...] | None = None, strides: tuple[int, ...] = (1,)) -> Tensor:
        """Return the next `count` zeros: flat, or with this `shape` and these `strides`."""
        start = self._used
        padding = -count % _ALIGNMENT
        self._used += count + padding
        return self._zeros.as_strided(shape or (count,), strides, start)


def _accumulator_size(conv: nn.Conv2d) -> int:
    """Return no less than a convolution takes, whichever layer runs it."""
    outputs, inputs = conv.weight.shape[:2]
    # The weights' gradient, the moments and the gradient sums, and the padding of up to six accumulators.
    size = conv.weight.numel() + 4 * outputs + 6 * _ALIGNMENT
    if conv.groups > 1:
        # The weights' gradient again, tap by tap.
        return size + 9 * outputs
    if outputs > inputs:
        # A projection's xᵀ·x, Σx and bias.
        return size + inputs * (inputs + 2)
    return size
