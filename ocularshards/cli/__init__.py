"""The command line. Each command parses, calls one function of the package, and prints."""

import click

import ocularshards
from ocularshards.cli import runs, sets


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, epilog="\b\nExample:\n  ocularshards demo")
@click.version_option(ocularshards.__version__)
def main() -> None:
    """Build eye-crop shards from face data sets, train periocular networks on them, and evaluate those."""


for _command in (sets.build, sets.info, sets.verify, sets.preview, runs.train, runs.prefetch):
    main.add_command(_command)
