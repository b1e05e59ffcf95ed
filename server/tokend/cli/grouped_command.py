"""A command with too many flags for one screen: `--help` has the common ones, and `--help-all` all."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import click

from tokend.cli.serve_flags import COMMON

_ALL = "tokend.help_all"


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
        help_all = click.Option(
            ["--help-all"],
            is_flag=True,
            is_eager=True,
            expose_value=False,
            callback=self._show_all,
            help="Show every flag and exit.",
        )
        super().__init__(name, params=[*params, *chain(*groups.values()), help_all], **settings)
        self._groups, self._hints = groups, hints

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        grouped = {option.name: option for option in chain(*self._groups.values())}
        others = [
            each
            for each in self.get_params(ctx)
            if isinstance(each, click.Option) and each.name not in grouped
        ]
        sections = [("Options", [*(grouped[name] for name in COMMON), *others])]
        for heading, options in (*self._groups.items(), ("Other", others)) if _ALL in ctx.meta else sections:
            with formatter.section(heading):
                rows = [row for option in options if (row := option.get_help_record(ctx))]
                formatter.write_dl(rows, col_max=28)

    def _show_all(self, ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
        if is_given and not ctx.resilient_parsing:
            ctx.meta[_ALL] = True
            click.echo(ctx.get_help())
            ctx.exit()

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if hint := self._hints.get(error.option_name):
                raise click.UsageError(f"there is no {error.option_name}; {hint}", ctx) from None
            raise
