"""Write commands.md and recipes.md from the code: python docs/reference.py"""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

from ocularshards.base.records import annotations_of, type_of
from ocularshards.cli import main
from ocularshards.models.backbones.graph import Adaptation
from ocularshards.training.recipe import Recipe, read_recipe

_MARK = "<!-- Written by `python docs/reference.py`. Change the code, and run that again. -->"
_RECIPES = ("paper", "arcface", "finetune", "face")
_ABOUT_RECIPES = """\
A *recipe* says how to train. `--recipe` names a built-in one or a TOML file, and `--set KEY=VALUE` changes one key.
In a file, a key such as `head.margin` is `margin` in the table `[head]`. A key that a file leaves out has its value
in `paper`. [Training](training.md#which-recipe) says which recipe to pick."""
_OTHER_KEYS = """\
The keys of the table `[net]` are arguments of the backbone. A head or an objective
[of your own](models.md#parts-of-your-own) takes its arguments from `[head]` or `[objective]` in the same way."""


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|").replace("<", "&lt;") for cell in cells) + " |"


def _option_row(option: click.Option) -> str:
    names, text = ", ".join([*option.opts, *option.secondary_opts]), str(option.help)
    if isinstance(option.type, click.Choice):
        text += f" One of {', '.join(option.type.choices)}."
    if option.show_default:
        default = {True: "on", False: "off"}[bool(option.default)] if option.is_flag else option.default
        text += f" Default: {default}."
    return _row(f"`{names} {option.metavar}`" if option.metavar else f"`{names}`", text)


def commands() -> Iterator[str]:
    yield from ("# Commands", "", _MARK, "")
    yield "A *set* is a folder of crops that `build` wrote, and a *run* is a folder with a model that `train` wrote."
    # The first command to have each option.
    owners: dict[str, str] = {}
    for name, command in main.commands.items():
        context = click.Context(command, info_name=name)
        usage = " ".join(["ocularshards", name, *command.collect_usage_pieces(context)])
        example = str(command.epilog).splitlines()[-1].strip()
        yield from ("", f"## {name}", "", f"`{usage}`", "", inspect.cleandoc(str(command.help)))
        yield from ("", "```", example, "```")
        rows = []
        repeated: dict[str, list[str]] = {}
        for option in (each for each in command.params if isinstance(each, click.Option)):
            if (owner := owners.setdefault(row := _option_row(option), name)) == name:
                rows.append(row)
            else:
                repeated.setdefault(owner, []).append(f"`{option.opts[0]}`")
        yield from ["", "| option | meaning |", "|---|---|", *rows] if rows else []
        for owner, options in repeated.items():
            yield from ("", f"As for [`{owner}`](#{owner}): {', '.join(options)}.")


def _keys(kind: type, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each dotted key, and the comment above it."""
    source = inspect.getsource(kind)
    for name, annotation in annotations_of(kind).items():
        takes = type_of(annotation)
        if isinstance(takes, msgspec.inspect.StructType):
            yield from _keys(annotation, f"{prefix}{name}.")
        elif not isinstance(takes, msgspec.inspect.DictType):
            if (comment := re.search(rf"# (.*)\n +{name}:", source)) is None:
                raise click.ClickException(f"{kind.__name__}.{name} has no comment above it.")
            yield prefix + name, comment[1]


def recipes() -> Iterator[str]:
    yield from ("# Recipe keys", "", _MARK, "", _ABOUT_RECIPES, "")
    yield from (_row("key", "meaning", *(f"`{name}`" for name in _RECIPES)), "|---" * (2 + len(_RECIPES)) + "|")
    for key, meaning in _keys(Recipe):
        values: list[Any] = [read_recipe(name) for name in _RECIPES]
        for part in key.split("."):
            values = [getattr(each, part) for each in values]
        yield _row(f"`{key}`", meaning, *("none" if each is None else json.dumps(each) for each in values))
    yield from ("", _OTHER_KEYS, "", "A run that starts from a face model has these `net` keys.", "")
    yield from (_row("key", "meaning", "default"), "|---" * 3 + "|")
    defaults = msgspec.structs.astuple(Adaptation())
    for (key, meaning), default in zip(_keys(Adaptation, "net."), defaults, strict=True):
        yield _row(f"`{key}`", meaning, json.dumps(default))


def pages() -> dict[str, str]:
    return {f"{page.__name__}.md": "\n".join(page()) + "\n" for page in (commands, recipes)}


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8")
