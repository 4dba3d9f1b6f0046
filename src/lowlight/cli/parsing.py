"""Registration of functions as Typer commands, with dataclasses as shared option groups."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Literal, cast, override

import typer
from typer.core import TyperArgument, TyperCommand
from typer.models import ArgumentInfo, OptionInfo

from lowlight.cli.console import Console

if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from typing import Protocol

    class _HelpFormatter(Protocol):
        """The part of Typer's help formatter that is used here. Typer does not export the class."""

        def section(self, name: str) -> AbstractContextManager[None]: ...

        def write_dl(self, rows: list[tuple[str, str]]) -> None: ...


_SWITCH_VALUES = dict.fromkeys(("on", "yes", "true"), True) | dict.fromkeys(
    ("off", "no", "false", "none"), False
)


def register_commands(app: typer.Typer, commands: Mapping[str, Callable[..., None]]) -> None:
    """Add `commands` to `app` by name. Each function must have a parameter ``console: Console``."""
    for name, function in commands.items():
        app.command(name, cls=_GroupedHelpCommand, help=function.__doc__)(_create_callback(name, function))


def _create_callback(command_name: str, function: Callable[..., None]) -> Callable[..., int]:
    """Wrap `function` so that each dataclass parameter is replaced by its fields in the signature."""
    parameters = inspect.signature(function).parameters
    group_fields = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)
    }

    def run_callback(**values: object) -> int:
        def build_argument(name: str) -> object:
            if name not in group_fields:
                return values[name]
            return parameters[name].annotation(**{field: values[field] for field in group_fields[name]})

        def call_function() -> None:
            function(**{name: build_argument(name) for name in parameters} | {"console": console})

        console = cast(Console, build_argument("console"))
        return console.run_command(command_name, call_function)

    flat_parameters = [
        member.replace(kind=member.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for member in (group_fields[name].values() if name in group_fields else [parameter])
    ]
    run_callback.__signature__ = inspect.Signature(flat_parameters)  # type: ignore[attr-defined]
    run_callback.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return run_callback


class _GroupedHelpCommand(TyperCommand):
    """A command whose help lists the options under their groups' headings, without importing Rich."""

    def _get_arguments(self) -> list[TyperArgument]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]

    @override
    def collect_usage_pieces(self, ctx: object) -> list[str]:
        return [*(argument.metavar or "" for argument in self._get_arguments()), "[OPTIONS]"]

    @override
    def format_options(self, ctx: object, formatter: _HelpFormatter) -> None:
        context, arguments = cast(typer.Context, ctx), self._get_arguments()
        sections = {
            "Arguments": [(argument.metavar or "", argument.help or "") for argument in arguments],
            "Options": [],
        }
        for parameter in self.get_params(context):
            if parameter not in arguments and (row := parameter.get_help_record(context)):
                heading = getattr(parameter, "rich_help_panel", None) or "Options"
                sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def declare_option(
    help_text: str, metavar: str | None = None, *flags: str, group: str | None = None
) -> OptionInfo:
    """Return an option under the heading `group`. Its default is not shown unless `help_text` states it."""
    option: OptionInfo = typer.Option(
        *flags, help=help_text, metavar=metavar, rich_help_panel=group, show_default=False
    )
    return option


def declare_argument(help_text: str, metavar: str) -> ArgumentInfo:
    argument: ArgumentInfo = typer.Argument(help=help_text, metavar=metavar, show_default=False)
    return argument


def declare_choice_option(help_text: str, choices: Collection[str]) -> OptionInfo:
    """Return an option whose value must be one of `choices`."""

    def validate_choice(value: str) -> str:
        if value not in choices:
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(choices)}")
        return value

    option: OptionInfo = typer.Option(
        help=f"{help_text}: {', '.join(choices)}.", metavar="NAME", callback=validate_choice
    )
    return option


def parse_numbers(text: str, option_name: str) -> list[float]:
    """Parse `text`, the comma-separated value of the option `option_name`."""
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(
            f"{format_flag(option_name)} must be comma-separated numbers, not {text!r}"
        ) from None


def parse_integers(text: str, option_name: str) -> list[int]:
    """Parse `text`, the comma-separated value of the option `option_name`, which must be integers."""
    numbers = parse_numbers(text, option_name)
    if not all(number.is_integer() for number in numbers):
        raise ValueError(f"{format_flag(option_name)} must be comma-separated integers, not {text!r}")
    return list(map(int, numbers))


def parse_switch(text: str, option_name: str, alternative: str = "") -> bool | Literal["auto"]:
    """Parse auto, on or off. `alternative` describes any other value of the option, for the error message."""
    word = text.strip().lower()
    if word == "auto":
        return "auto"
    if word not in _SWITCH_VALUES:
        choices = f"auto, on, off or {alternative}" if alternative else "auto, on or off"
        raise ValueError(f"{format_flag(option_name)} must be {choices}, not {text!r}")
    return _SWITCH_VALUES[word]


def format_flag(option_name: str) -> str:
    return f"--{option_name.replace('_', '-')}"
