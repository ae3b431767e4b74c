"""The command line. Each command parses, calls one function of the package, and prints."""

import click

import ocularshards
from ocularshards.cli import models, runs, sets


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, epilog="\b\nExample:\n  ocularshards demo")
@click.version_option(ocularshards.__version__)
def main() -> None:
    """Build eye-crop shards from face data sets, train periocular networks on them, and evaluate those."""


for _module in (sets, runs, models):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            main.add_command(_command)
