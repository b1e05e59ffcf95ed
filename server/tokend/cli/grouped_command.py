"""A command with too many flags for one flat list."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import click


class GroupedCommand(click.Command):
    def __init__(
        self,
        name: str,
        params: list[click.Parameter],
        groups: Mapping[str, Sequence[click.Option]],
        hints: Mapping[str, str],
        **settings: Any,
    ) -> None:
        """`groups` has the flags, by heading. `hints` says what to write in place of a flag that it lacks."""
        super().__init__(name, params=[*params, *chain(*groups.values())], **settings)
        self._groups, self._hints = groups, hints

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        grouped = set(chain(*self._groups.values()))
        others = [
            each for each in self.get_params(ctx) if isinstance(each, click.Option) and each not in grouped
        ]
        for heading, options in (*self._groups.items(), ("Other", others)):
            with formatter.section(heading):
                formatter.write_dl([row for option in options if (row := option.get_help_record(ctx))])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if hint := self._hints.get(error.option_name):
                raise click.UsageError(f"there is no {error.option_name}; {hint}", ctx) from None
            raise
