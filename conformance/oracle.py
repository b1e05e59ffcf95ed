"""vLLM's answers. They are kept under build/, so vLLM starts only for a case that it has not seen."""

import contextlib
import json
from collections.abc import Sequence
from datetime import date

from conformance import engine
from conformance.answers import Answer, ask, digest
from conformance.cases import Case
from conformance.suites import BUILD, Suite, folder_of


class Oracle(contextlib.ExitStack):
    """Runs one vLLM at a time, or uses the one at `address`."""

    def __init__(self, address: str | None = None) -> None:
        super().__init__()
        self._given_address = address
        self._address, self._started_for = "", ("", [""])

    def answers(self, suite: Suite, cases: Sequence[Case]) -> list[Answer]:
        template = suite.template.read_text() if suite.template else ""
        today = date.today().isoformat() if "strftime_now" in template else ""
        setting = digest(
            [engine.VERSION, suite.vllm_flags, suite.shared_flags, suite.fields, template, today]
        )
        keys = [digest([setting, case]) for case in cases]
        path = BUILD / "answers" / f"{suite.name}.json"
        known: dict[str, Answer] = json.loads(path.read_bytes()) if path.exists() else {}
        if new := {key: case for key, case in zip(keys, cases, strict=True) if key not in known}:
            known |= zip(new, ask(self._serve(suite), suite.model, new.values(), suite.fields), strict=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({key: known[key] for key in keys}))
        # What makes vLLM itself fail is a bad request too.
        return [[{"status": 400}] if known[key] == [{"status": 500}] else known[key] for key in keys]

    def _serve(self, suite: Suite) -> str:
        flags = engine.flags_for(suite)
        if self._given_address:
            self._address = self._given_address
        elif self._started_for != (suite.model, flags):
            self.close()
            self._address, _ = self.enter_context(engine.running(suite.model, folder_of(suite.model), flags))
            self._started_for = (suite.model, flags)
        if suite.template:
            engine.reconfigure(self._address, suite)
        return self._address
