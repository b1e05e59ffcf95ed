"""What stands beside a loaded model, so that tokend can answer for it as its engine would."""

from dataclasses import dataclass

from tokend.text.prompts.sampling.reply_settings import ReplySettings
from tokend.text.spec import Json
from tokend.upstream.distrust import Distrust
from tokend.upstream.engine_address import EngineAddress
from tokend.upstream.engine_settings import EngineSettings


@dataclass(frozen=True)
class Link:
    """A model's --upstream."""

    address: EngineAddress
    # What the model was loaded with. None until the engine has been reached.
    settings: EngineSettings | None
    # Why all of its bodies are forwarded, or "".
    difference: str
    distrust: Distrust


@dataclass(frozen=True)
class EngineProfile:
    replies: ReplySettings
    # For the render fingerprint. None if the files' hashes are not known.
    manifest: Json | None
    is_from_hub: bool
    link: Link | None = None
