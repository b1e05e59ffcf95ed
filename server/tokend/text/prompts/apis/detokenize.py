"""What `transformers`, and so vLLM's /detokenize, does to a text after decoding it."""

from tokend.text.model import Model

_FORCED = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
# Each loses its spaces, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def cleaned_up(text: str, model: Model) -> str:
    attributes = model.attributes
    if attributes["clean_up_tokenization_spaces"] and (not attributes["is_bpe"] or attributes[_FORCED]):
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
    return text
