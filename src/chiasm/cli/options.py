"""Flags made from the typed settings, so that the two cannot drift apart."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from chiasm.config import flag

_Command = TypeVar("_Command", bound=Callable[..., None])


def with_settings(*groups: type[BaseModel], without: tuple[str, ...] = ()) -> Callable[[_Command], _Command]:
    """Put a flag for each field in place of a command's `**settings`. One that is not given is None."""

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        added = [
            _parameter(name, field, group.__doc__)
            for group in groups
            for name, field in group.model_fields.items()
            if name not in without
        ]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(name: str, field: FieldInfo, panel: str | None) -> inspect.Parameter:
    """Values stay text here: the settings convert and check them, with one wording for all callers."""
    kinds = _plain_types(field.annotation)
    kind: Any = list[str] if kinds & {list, dict} else bool if bool in kinds else str
    option = typer.Option(
        f"{flag(name)}/{flag('no_' + name)}" if kind is bool and field.default is None else flag(name),
        help=field.description,
        rich_help_panel=panel,
        metavar="N" if kinds & {int, float} else None if kind is bool else "TEXT",
        show_default=str(field.default) if field.default not in (None, False, {}) else False,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def _plain_types(annotation: Any) -> set[Any]:
    """Every type that an annotation mentions, at any depth."""
    return {get_origin(annotation) or annotation}.union(*map(_plain_types, get_args(annotation)))
