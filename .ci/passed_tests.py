"""A pytest plugin that lets CI run the suite in two settings, no test twice, and count what neither ran."""

from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--passed-tests", type=Path, help="Leave out the tests in this file, and add to it.")


def _passed(config: pytest.Config) -> list[str]:
    path = config.getoption("--passed-tests")
    return path.read_text().splitlines() if path.exists() else []


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    passed = set(_passed(config))
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
    items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # Under xdist, only the controller has every result.
        passed = [*_passed(config), *(report.nodeid for report in terminalreporter.stats.get("passed", []))]
        config.getoption("--passed-tests").write_text("".join(f"{test}\n" for test in passed))
        skipped = terminalreporter.stats.get("skipped", [])
        config.getoption("--passed-tests").with_name("skipped").write_text(f"{len(skipped)}\n")
