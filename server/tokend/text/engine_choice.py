"""Decides which engine serves a model."""

from typing import Literal

from tokend.text.engine import Engine
from tokend.text.library import LibraryEngine
from tokend.text.spec import Spec

EngineChoice = Literal["auto", "kernel", "library"]


def choose_engine(spec: Spec, library: LibraryEngine, choice: EngineChoice) -> tuple[Engine, str]:
    """The engine, and the reason for it in words."""
    return library, "it is the only engine"
