"""What all commands share: options from their records, plain errors, and notes on standard error."""

import logging
import os
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import click

from ocularshards.errors import OcularshardsError, needs
from ocularshards.options import Options, choices, kind_of

F = TypeVar("F", bound=Callable[..., Any])


class Command(click.Command):
    def __init__(self, *args: Any, example: str, **settings: Any):
        super().__init__(*args, **settings)
        self.epilog = f"\b\nExample:\n  {example}"
        self.context_settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}

    def invoke(self, context: click.Context) -> Any:
        log = logging.getLogger("ocularshards")
        log.handlers, log.propagate = [logging.StreamHandler()], False
        # Under torchrun, the first rank speaks for all.
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
        try:
            with needs(None):
                return super().invoke(context)
        except OcularshardsError as error:
            click.echo(f"Error: {error}", err=True)
            context.exit(error.exit_code)
        except OSError as error:
            if error.filename is None:
                raise
            raise click.ClickException(f"{error.filename}: {error.strerror}.") from None


def command(example: str, name: str | None = None) -> Callable[[Callable[..., Any]], click.Command]:
    return click.command(name, cls=Command, example=example)


def options_of(record: type[Options]) -> Callable[[F], F]:
    """A command-line option for each field of `record`."""

    def decorate(function: F) -> F:
        for entry in reversed(fields(record)):
            flag, kind = entry.name.replace("_", "-"), kind_of(entry.type)
            function = click.option(
                f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}",
                type=click.Choice(allowed, case_sensitive=False) if (allowed := choices(entry.type)) else kind,
                default=entry.default,
                show_default=entry.default is not None,
                metavar=entry.metadata["metavar"],
                help=entry.metadata["help"],
            )(function)
        return function

    return decorate
