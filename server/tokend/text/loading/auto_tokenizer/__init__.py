"""What `transformers.AutoTokenizer` makes of a model's files, worked out without `transformers`.

It picks a tokenizer class (class_choice.py). Most classes keep only the vocabulary and the merges of
tokenizer.json and build their own pipeline (classes.py). Then it adds the tokens that the side files and the
class name (tokens.py). rebuild.py writes the outcome as a tokenizer.json.
"""

from tokend.text.loading.auto_tokenizer.attributes import read_attributes
from tokend.text.loading.auto_tokenizer.class_choice import GENERIC, choose_class
from tokend.text.loading.auto_tokenizer.rebuild import NotReproduced, Rebuilt, rebuild

__all__ = ["GENERIC", "NotReproduced", "Rebuilt", "choose_class", "read_attributes", "rebuild"]
