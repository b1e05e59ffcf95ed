import re

import pytest
from click.testing import CliRunner

from tokend.cli.main import tokend


def serve(*arguments):
    return CliRunner().invoke(tokend, ["serve", *arguments])


def test_the_help_has_every_flag_once_under_its_topic():
    _, *parts = re.split(r"^(\w[\w ]*):$", serve("--help-all").output, flags=re.MULTILINE)
    topics = {
        heading: re.findall(r"^  (?:-h, )?(--[\w-]+)", text, re.MULTILINE)
        for heading, text in zip(parts[::2], parts[1::2], strict=True)
    }
    assert "--listen" in topics["Addresses"] and "--max-queue-ms" in topics["Limits"]
    assert topics.pop("Other") == ["--help-all", "--help"]
    flags = [each.opts[0] for each in tokend.get_command(None, "serve").params if each.name != "sources"]
    assert [flag for listed in topics.values() for flag in listed] == flags[:-1]


def test_the_short_help_fits_one_screen():
    lines = CliRunner().invoke(tokend, ["serve", "--help"], terminal_width=110).output.splitlines()
    assert len(lines) <= 32 and any("--help-all" in line for line in lines)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--model", "X"], "as an argument"),
        (["--model=X"], "as an argument"),
        (["demo", "--port", "80"], "--listen HOST:PORT"),
        (["--worker", "2"], "--workers"),
    ],
)
def test_a_flag_that_does_not_exist(arguments, advice):
    result = serve(*arguments)
    assert result.exit_code == 2
    assert advice in result.output and "--socket-mode" not in result.output
