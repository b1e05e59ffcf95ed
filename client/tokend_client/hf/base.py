"""The base classes: those of `transformers` if it is installed, since its users check `isinstance`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any


class _Columns(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the encoding has no {name}, only {list(self)}")
        return self[name]

    def to(self, device: Any) -> "_Columns":
        self.update({name: column.to(device) for name, column in self.items()})
        return self


if TYPE_CHECKING or not find_spec("transformers"):
    TokenizerBase = object
    BatchEncoding = _Columns
else:
    TokenizerBase = import_module("transformers").PreTrainedTokenizerBase
    BatchEncoding = import_module("transformers").BatchEncoding


def unsupported(what: str, advice: str = "use a local tokenizer for that") -> NotImplementedError:
    return NotImplementedError(f"RemoteTokenizer does not support {what}; {advice}")
