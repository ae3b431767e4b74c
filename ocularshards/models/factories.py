"""A user's own modules, named as module:factory."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from ocularshards.errors import OcularshardsError


def import_factory(name: str) -> Callable[..., Any]:
    """The current folder is searched last."""
    module, _, function = name.partition(":")
    # The name may come from a model file, which must not be able to call the likes of os:abort.
    if module.partition(".")[0] in sys.stdlib_module_names or not function.isidentifier():
        raise OcularshardsError(f"{name!r} does not name a factory of your own, as module:factory.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        factory: Callable[..., Any] = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise OcularshardsError(f"Cannot import {name}: {error}.") from None
    if not callable(factory):
        raise OcularshardsError(f"{name} is no function or class.")
    return factory


def accepts(factory: Callable[..., Any], key: str, *, by_name: bool = False) -> bool:
    """Whether it takes this keyword argument. With `by_name`, **kwargs do not count."""
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return key in parameters or (takes_any and not by_name)


def call_factory(name: str, /, *arguments: Any, **keywords: Any) -> nn.Module:
    factory = import_factory(name)
    try:
        inspect.signature(factory).bind(*arguments, **keywords)
    except TypeError as error:
        raise OcularshardsError(f"Cannot call {name} with the recipe's arguments: {error}.") from None
    made = factory(*arguments, **keywords)
    if not isinstance(made, nn.Module):
        raise OcularshardsError(f"{name} gives a {type(made).__name__}, not a torch.nn.Module.")
    return made
