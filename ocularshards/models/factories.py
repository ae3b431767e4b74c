"""A user's own modules, named as module:factory."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, get_origin

from torch import nn

from ocularshards.constraints import checked
from ocularshards.errors import OcularshardsError, one_line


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


def refusal_of(factory: Callable[..., Any], key: str, positional: int = 0) -> str | None:
    """Why it does not take this keyword argument after so many `positional` ones, if it does not."""
    parameters = list(inspect.signature(factory).parameters.values())
    free = [parameter.name for parameter in parameters[positional:]]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if key in free or (takes_any and key not in [parameter.name for parameter in parameters]):
        return None
    return f"takes only {', '.join(free)}" if free else "takes no arguments"


def checked_arguments(factory: Callable[..., Any], arguments: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Those with a number's annotation are held to it. A refusal puts `prefix` before the argument's name."""
    parameters = inspect.signature(factory).parameters
    values = dict(arguments)
    for key, value in arguments.items():
        annotation = parameters[key].annotation if key in parameters else None
        if annotation in (int, float, bool) or get_origin(annotation) is Annotated:
            values[key] = checked(prefix + key, value, annotation)
    return values


def construct(name: str, factory: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> nn.Module:
    """Call a factory. Where that fails, the error has its `name`, and the keywords from the recipe."""
    try:
        made = factory(*arguments, **keywords)
    except OcularshardsError:
        raise
    except Exception as error:  # A user's code raises any kind.
        given = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
        raise OcularshardsError(
            f"{name} cannot be made{f' with {given}' if given else ''} ({one_line(error)})."
        ) from error
    if not isinstance(made, nn.Module):
        raise OcularshardsError(f"{name} gives a {type(made).__name__}, not a torch.nn.Module.")
    return made


def call_factory(name: str, /, *arguments: Any, **keywords: Any) -> nn.Module:
    return construct(name, import_factory(name), *arguments, **keywords)
