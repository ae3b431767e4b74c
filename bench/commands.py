"""Every command and public reader on a small input and on one ten times as large: python -m bench.commands"""

import shlex
import tempfile
from pathlib import Path

import click

from bench import inputs
from bench.scale import measured

_PHOTO = "photos/train/n000000/000{}_01.jpg"
_TABLE = f"--landmarks photos/{inputs.TABLE}"
_PAIR = f"{_PHOTO.format(1)} {_PHOTO.format(2)}"
_DETECT = "--detect always --detector {detector}"
COMMANDS = {
    "--help": "--help",
    "build": "build photos set",
    "build, when finished already": "build photos set",
    "build, detecting": f"build photos detected {_DETECT}",
    "info": "info set",
    "verify": "verify set",
    "preview": "preview set sheet.png",
    "split": "split set train-set test-set",
    "overlap": "overlap set test-set shared.csv",
    "push": "push set file://{folder}/pushed",
    "prefetch": "prefetch --data file://{folder}/set --cache cache",
    "train, two steps": "train --data set --out run --init imagenet --batch-size 8 --max-steps 2",
    "evaluate a run": "evaluate run --data test-set --out run-report",
    "export": "export run model.onnx",
    "export --int8": "export run int8.onnx --int8 --data test-set",
    "embed a fifth of the set": "embed run test-set test.parquet",
    "embed a set, ONNX": "embed model.onnx set set.parquet",
    "embed photos, int8": f"embed int8.onnx photos/train photos.parquet {_TABLE}",
    "evaluate descriptors": "evaluate set.parquet --data set --out report",
    "evaluate descriptors, identification": "evaluate set.parquet --data set --out ranks --protocol identification",
    "compare": f"compare run {_PAIR} {_TABLE}",
    "compare, ONNX": f"compare model.onnx {_PAIR} {_TABLE}",
    "compare, ONNX, detecting": f"compare model.onnx {_PAIR} {_DETECT}",
    "enrol photos, int8": f"enrol int8.onnx people.parquet photos/train --identity Ann {_TABLE}",
    "search, ONNX": f"search model.onnx set.parquet {_PHOTO.format(1)} {_TABLE}",
}
FUNCTIONS = {
    "a pass over ShardSet": "for _ in ocularshards.ShardSet('set'): pass",
    "a pass over stream": "for _ in ocularshards.stream('set'): pass",
    "an epoch of Loader": "for _ in ocularshards.Loader('set', 128): pass",
    "load_model": "ocularshards.load_model('run')",
    "100 searches by one Matcher, int8, detecting": (
        "options = ocularshards.LandmarkOptions(detector='{detector}')\n"
        "matcher, gallery = ocularshards.Matcher('int8.onnx', options), ocularshards.Gallery('set.parquet')\n"
        f"for _ in range(100): matcher.search(gallery, open('{_PHOTO.format(1)}', 'rb').read())"
    ),
}


@click.command(help=__doc__)
@click.option("--count", default=600, show_default=True, help="Synthetic photos in the small input.")
@click.option("--detector", type=click.Path(exists=True, resolve_path=True), help="For the commands that detect.")
def main(count: int, detector: str | None) -> None:
    lines = {name: ["-m", "ocularshards", *shlex.split(line)] for name, line in COMMANDS.items()}
    lines |= {name: ["-c", f"import ocularshards\n{code}"] for name, code in FUNCTIONS.items()}
    with tempfile.TemporaryDirectory() as scratch:
        synthetic = inputs.synthetic_photos(Path(scratch, "synthetic"), 30, 20, 70)
        folders = [
            inputs.repeated(synthetic, Path(scratch, str(total), "photos"), total).parent
            for total in (count, 10 * count)
        ]
        click.echo(f"| | {count:,} photos | {10 * count:,} photos |\n|---|--:|--:|")
        for name, words in lines.items():
            if detector or "detecting" not in name:
                cells = [
                    measured(*(word.format(folder=at, detector=detector) for word in words), folder=at)
                    for at in folders
                ]
                click.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
