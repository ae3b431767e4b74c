"""A feature map whose batch norm is still to be applied, and a gradient whose batch norm is still to be undone.

For one channel of a convolution's raw output y, over M pixels, with r = 1/√(variance + eps):

    forwards, z = activation(scale·y + shift), where scale = gamma·r and shift = beta − mean·scale;
    backwards, g is dz where the activation lets it through, and 0 elsewhere;
    dbeta = Σg and dgamma = r·(Σg·y − mean·Σg);
    dy = a·g + b·y + c, where a = scale, b = −scale·r·dgamma/M and c = −scale·dbeta/M − b·mean.

Both z and dy are a few operations on values that a kernel loads anyway. So neither is stored unless that is faster,
and storing one is called materializing it.
"""

from typing import Any, NamedTuple

from torch import Tensor

# An activation is a clamp from 0 to its cap. A cap of 0 means no activation.
LINEAR, RELU, RELU6 = 0.0, 3e38, 6.0


class LazyMap(NamedTuple):
    """A map that stands for z = activation(`values`·scale + shift), or for `values` where there is no `affine`.

    Where there are `grad_sums`, the backward pass of whatever reads the map must turn dz into g, add Σg and Σg·y to
    `grad_sums`, and give g to autograd as the gradient of `values`.

    Attributes:
        values: IMAGES × H × H × C.
        affine: 4 × C, the rows being scale, shift, mean and r.
        cap: LINEAR, RELU or RELU6. Without an `affine` the activation has been applied, and only masks the gradient.
        grad_sums: 2 × C zeros, for Σg and Σg·y.
        raw: y, where `values` is something else, as after a residual sum.
        checked: An earlier pass took the same layers on the same shapes, so the kernels' entries skip their checks.
    """

    values: Tensor
    affine: Tensor | None = None
    cap: float = LINEAR
    grad_sums: Tensor | None = None
    raw: Tensor | None = None
    checked: bool = False

    def with_values(self, values: Tensor) -> LazyMap:
        """Return the same norm and activation, pending on other `values`."""
        return LazyMap(values, *self[1:])

    def detached(self) -> LazyMap:
        """Return the same map outside autograd's graph."""
        return LazyMap(self.values.detach(), *self[1:])

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of a kernel that reads the map."""
        return {"x": self.values, "affine": self.affine, "CAP": self.cap}

    def backward_arguments(self) -> dict[str, Any]:
        """Return the arguments of a kernel that writes the map's gradient."""
        return {"x": self.values, "affine": self.affine, "CAP": self.cap, "grad_sums": self.grad_sums, "raw": self.raw}


class LazyGradient(NamedTuple):
    """A gradient that stands for dy = a·`g` + b·`y` + c, or for `g` where there are no `coefficients`.

    Attributes:
        g: IMAGES × OH × OH × N. It may be some of the channels of a wider map.
        y: The convolution's raw output, with the strides of `g`.
        coefficients: 3 × N, the rows being a, b and c.
    """

    g: Tensor
    y: Tensor | None = None
    coefficients: Tensor | None = None

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of a kernel that reads the gradient."""
        return {"g": self.g, "y": self.y, "coefficients": self.coefficients, "PITCH": self.g.stride(2)}
