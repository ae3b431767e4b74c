"""Triton kernels that train the built-in backbones with fewer passes over memory.

These networks are bound by memory, and batch norm is half of their traffic. Here it has no pass of its own:

- A convolution writes its raw output, and sums it for the batch statistics on the way out.
- Whatever reads that output applies the norm and the activation on the way in.
- Backwards, the reader masks the gradient by the activation and sums it, and the writer finishes the norm's gradient
  as it loads.

The kernels work on the plain modules' own parameters and buffers, so checkpoints are the same with and without them.

Start with `lazy`, which gives the mathematics and the two types that all kernels exchange. `networks` is the entry: it
spells out each backbone in the differentiable `layers`, which call `dense`, `depthwise`, `projection`, `pooling`,
`elementwise` and `norm`.

Feature maps are square and channels-last: IMAGES × H × H × C going in, and IMAGES × OH × OH × N coming out. As
matrices they have M rows, one for each pixel. BM, BN, BK and BC are tile sizes, and a pitch is the stride between rows.
Maps are in the compute type (bfloat16 in training). Statistics, sums and parameters' gradients are in float32.
"""
