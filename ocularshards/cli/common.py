"""What all commands share: options from their records, plain errors, and notes on standard error."""

import atexit
import gc
import logging
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import wraps
from typing import Any

import click
from msgspec import inspect

from ocularshards.base.progress import silence_pillow
from ocularshards.base.records import type_of
from ocularshards.errors import OcularshardsError, hide_secrets, needs
from ocularshards.options import Options, flag

_INPUTS = (
    *("data", "eval_data", "labels", "pattern", "landmarks", "pose_list", "split", "fold"),
    *("exclude", "protocol", "gallery", "faces", "by", "identity"),
)


class Command(click.Command):
    def __init__(self, *args: Any, example: str, **settings: Any):
        super().__init__(*args, **settings)
        self.epilog = f"\b\nExample:\n  {example}"
        self.context_settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Refuse a repeated input.

        click keeps only the last value, which suits a script's settings and not its input.
        """
        _, _, given = self.make_parser(context).parse_args(list(args))
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple and not context.resilient_parsing:
                if option.name in _INPUTS:
                    raise click.UsageError(f"{option.opts[0]} is given {times} times, and takes one value.", context)
                if os.environ.get("RANK", "0") == "0":
                    click.echo(f"{option.opts[0]} is given {times} times. The last counts.", err=True)
        try:
            return super().parse_args(context, args)
        except click.UsageError as error:
            error.message = hide_secrets(error.message)  # type: ignore[misc]
            raise

    def invoke(self, context: click.Context) -> Any:
        log = logging.getLogger("ocularshards")
        log.handlers, log.propagate = [logging.StreamHandler()], False
        # Under torchrun, the first rank speaks for all.
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
        silence_pillow()
        atexit.unregister(_skip_last_collections)
        atexit.register(_skip_last_collections)
        try:
            # A rank that waits for the others cannot run a handler, and training has its own once it has begun.
            with needs(None), nullcontext() if self.name == "train" else _cleaning_up_on_sigterm():
                return super().invoke(context)
        except OcularshardsError as error:
            click.echo(f"Error: {error}", err=True)
            context.exit(error.exit_code)
        except MemoryError as error:
            raise click.ClickException(f"There is not enough memory. {error}".strip()) from None
        except OSError as error:
            if error.filename is None:
                raise
            raise click.ClickException(hide_secrets(f"{error.filename}: {error.strerror}.")) from None


def _skip_last_collections() -> None:
    """Leave everything uncollected at exit, which saves up to two seconds."""
    gc.freeze()
    if "triton" in sys.modules:
        # Triton's bindings would list it all as leaks, once Python has ended. Only Python keeps standard error.
        sys.stderr = open(os.dup(2), "w", buffering=1, closefd=False)  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the collector from going through what is imported, now and later. All of it lives to the end."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """Have SIGTERM end a command as Ctrl-C does, so that it removes its unfinished files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def leave(number: int, _: object) -> None:
        sys.exit(128 + number)

    previous = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def command(example: str, name: str | None = None) -> Callable[[Callable[..., Any]], click.Command]:
    return click.command(name, cls=Command, example=example)


def options_of(record: type[Options]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds a command-line option for each field of `record`, and passes them as `options`."""

    def decorate(given_a_record: Callable[..., None]) -> Callable[..., None]:
        @wraps(given_a_record)
        def function(**arguments: Any) -> None:
            own = {entry.name: arguments.pop(entry.name) for entry in fields(record) if entry.name in arguments}
            given_a_record(options=record(**own), **arguments)

        for entry in reversed(fields(record)):
            kind, name = type_of(entry.type), flag(entry.name)
            if isinstance(kind, inspect.BoolType):
                name = f"{name}/--no-{name[2:]}"
            click.option(
                name,
                type=_click_type(kind),
                multiple=isinstance(kind, inspect.VarTupleType),
                default=entry.default,
                show_default=entry.default not in (None, ()),
                metavar=entry.metadata["metavar"],
                help=entry.metadata["help"],
            )(function)
        return function

    return decorate


def _click_type(kind: inspect.Type) -> Any:
    if isinstance(kind, inspect.VarTupleType):
        return _click_type(kind.item_type)
    if isinstance(kind, inspect.LiteralType):
        return click.Choice(kind.values, case_sensitive=False)
    return {inspect.BoolType: bool, inspect.IntType: int, inspect.FloatType: float}.get(type(kind), str)
