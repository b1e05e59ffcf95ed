"""Where a prompt can be cut so that its segments, encoded alone, give the ids of the whole.

A tokenizer first cuts its input at added tokens, and nothing that follows looks across a cut. So a
prompt can be cut just before an added token, provided that every occurrence of that token's text is
matched whatever surrounds it. Each later segment then begins with the token, which also keeps right
the pipelines that treat the start of the input specially.
"""

from collections.abc import Sequence

from tokend.text.model import Model
from tokend.text.prompts.renderers.template.samples import PLAIN_CHAT
from tokend.text.prompts.renderers.template.template import ChatTemplate
from tokend.text.spec import AddedToken


def choose_boundary(model: Model, template: ChatTemplate) -> bytes | None:
    """The token to cut before: of those that are safe, the one that the template writes most often."""
    sample = template.sample(PLAIN_CHAT) or template.own_text
    written = [token for token in model.added_tokens if token.content in sample]
    written.sort(key=lambda token: (-sample.count(token.content), -sample.rindex(token.content)))
    return next((token.content.encode() for token in written if is_boundary(token, model.added_tokens)), None)


def is_boundary(token: AddedToken, added_tokens: Sequence[AddedToken]) -> bool:
    text = token.content
    # Such a first character ends a word, and a run of whitespace, just as the end of the input does.
    if token.normalized or len(text) < 2 or text[0] not in "<[":
        return False
    beginnings = tuple(text[:length] for length in range(1, len(text)))
    # Normalized tokens are sought later, between the others, so they cannot get in the way.
    for other in (other for other in added_tokens if not other.normalized):
        reaches_across = other.content[1:].endswith(beginnings) or text in other.content[1:]
        depends_on_left = other.content.startswith(text) and (other.lstrip or other.single_word)
        if reaches_across or depends_on_left:
            return False
    return True
