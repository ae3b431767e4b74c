"""What several test files share."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from click.testing import CliRunner
from PIL import Image

import ocularshards
from ocularshards.cli import main

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "ocularshards"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
HEADER = "NAME_ID,P1X,P1Y,P2X,P2Y,P3X,P3Y"


def cli(*arguments, fails=False, trusting=True):
    """The command's output, run in this process. A traceback is a failure whatever the exit code.

    The tests' tiny network is code of their own, which they trust.
    """
    if trusting and arguments[0] in ("evaluate", "embed", "compare", "search", "export"):
        arguments = (*arguments, "--trust-code")
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


@contextmanager
def started(*command, **options):
    """A process in a group of its own, which is killed at the end."""
    process = subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )
    try:
        yield process
    finally:
        for pid in descendants(process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(*command, fails=False, **options):
    with started(*command, **options) as process:
        output = process.communicate(timeout=600)[0]
    assert bool(process.returncode) == fails, output
    return output


def descendants(pid):
    import psutil

    with suppress(psutil.NoSuchProcess):
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    return []


def wait_for(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks):
    return *TORCHRUN, "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def statuses(folder):
    faces = pq.read_table(folder / "faces.parquet").to_pydict()
    return dict(zip(faces["source"], faces["status"], strict=True))


def metrics(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def smooth_picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(30, 226, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def trusting(function):
    def call(*arguments, **options):
        return function(*arguments, **options, trust_code=True)

    return call


compare, embed, load_model = map(trusting, (ocularshards.compare, ocularshards.embed, ocularshards.load_model))


def evaluate(runs, data, out, options=None):
    return ocularshards.evaluate(runs, data, out, replace(options or ocularshards.EvaluateOptions(), trust_code=True))


def face_model(path, shape):
    """Its descriptor is the mean of each colour in each of 7 × 7 patches."""
    import onnx
    from onnx import TensorProto, helper

    nodes = [helper.make_node("AveragePool", ["x"], ["p"], kernel_shape=[16, 16], strides=[16, 16])]
    nodes.append(helper.make_node("Flatten", ["p"], ["y"]))
    values = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, each)
        for name, each in (("x", shape), ("y", [shape[0], None]))
    ]
    graph = helper.make_graph(nodes, "face", values[:1], values[1:])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


def eye_set(folder, seed=0, people=6, each=3, **options):
    """A set of random images of one eye, which have the same names whatever the seed."""
    for number in range(people * each):
        (path := folder.with_name(f"{folder.name}-images") / f"p{number // each}/{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        smooth_picture(33, 33, 1000 * seed + number).save(path)
    options = {"format": "eyes", "size": 33, "workers": 1, "check_landmarks": False} | options
    ocularshards.build(path.parents[1], folder, ocularshards.BuildOptions(**options))
    return folder


def pixel_export(path, size=33, model="0" * 16):
    """An export whose descriptor is the crop's pixels less mid grey."""
    import onnx

    graph = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        pixels (uint8[N, {size}, {size}, 3] crops) => (float[N, {3 * size * size}] descriptors)
        <float grey = {{128}}> {{
            floats = Cast <to = 1> (crops)
            centred = Sub (floats, grey)
            descriptors = Flatten (centred)
        }}""")
    geometry = {"crop": "eyes", "size": size, "eye_spacing": size}
    onnx.helper.set_model_props(graph, {"geometry": json.dumps(geometry), "model": json.dumps(model)})
    onnx.save(graph, path)
    return path


def described(path):
    return {(row["source"], row["side"]): row["descriptor"] for row in pq.read_table(path).to_pylist()}


def config_of(options, sets):
    from ocularshards.training.config import Start, make_config

    return make_config(options, Start.of(options), sets, (), None)
