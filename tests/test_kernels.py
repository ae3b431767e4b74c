import os
import sys

import kernel_cases
import pytest
from support import run


@pytest.mark.parametrize(
    ("net", "algorithm"), [("squeezenet", "fused"), ("mobilenetv2", "split"), ("resnet50", "cublas")]
)
def test_fused_kernels_match_the_plain_layers_in_tritons_interpreter(net, algorithm):
    run(
        sys.executable,
        kernel_cases.__file__,
        net,
        algorithm,
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
    )
