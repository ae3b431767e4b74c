"""Every command and public reader on a small input and on one ten times as large: python -m bench.commands"""

import shlex
import tempfile
from pathlib import Path

import click

from bench import inputs
from bench.scale import measured

_PHOTO = "photos/train/n000000/000{}_01.jpg"
_TABLE = f"--landmarks photos/{inputs.TABLE}"
COMMANDS = {
    "--help": "--help",
    "build": "build photos set",
    "build, when finished already": "build photos set",
    "info": "info set",
    "verify": "verify set",
    "preview": "preview set sheet.png",
    "prefetch": "prefetch --data file://{folder}/set --cache cache",
    "train, two steps": "train --data set --out run --net squeezenet --batch-size 8 --max-steps 2",
    "embed a set": "embed run set set.parquet",
    "embed photos": f"embed run photos/train/n000000 photos.parquet {_TABLE}",
    "evaluate descriptors": "evaluate set.parquet --data set --out report",
    "compare": f"compare run {_PHOTO.format(1)} {_PHOTO.format(2)} {_TABLE}",
    "export": "export run model.onnx",
}
FUNCTIONS = {
    "a pass over ShardSet": "for _ in ocularshards.ShardSet('set'): pass",
    "a pass over stream": "for _ in ocularshards.stream('set'): pass",
    "an epoch of Loader": "for _ in ocularshards.Loader('set', 128): pass",
    "load_model": "ocularshards.load_model('run')",
}


@click.command(help=__doc__)
@click.option("--count", default=600, show_default=True, help="Synthetic photos in the small input.")
def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        synthetic = inputs.synthetic_photos(Path(scratch, "synthetic"), 30, 20, 70)
        folders = [
            inputs.repeated(synthetic, Path(scratch, str(total), "photos"), total).parent
            for total in (count, 10 * count)
        ]
        click.echo(f"| | {count:,} photos | {10 * count:,} photos |\n|---|--:|--:|")
        for name, line in COMMANDS.items():
            cells = [
                measured("-m", "ocularshards", *(word.format(folder=at) for word in shlex.split(line)), folder=at)
                for at in folders
            ]
            click.echo(f"| {name} | {' | '.join(cells)} |")
        for name, code in FUNCTIONS.items():
            cells = [measured("-c", f"import ocularshards\n{code}", folder=at) for at in folders]
            click.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
