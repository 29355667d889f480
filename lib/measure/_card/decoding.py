"""Tokens that the card chose have no values, so a tokenizer decodes them as a placeholder."""

from contextlib import suppress
from importlib import import_module
from typing import Any

from lib.measure._card.placeholder import TEXT, Placeholder
from lib.measure._card.replacements import replaces

_DECODERS = {
    "tokenizers.Tokenizer": "decode decode_batch",
    "sentencepiece.SentencePieceProcessor": "Decode decode",
    "tiktoken.Encoding": "decode",
}


def _is_unknown(ids: Any) -> bool:
    return any(map(_is_unknown, ids)) if isinstance(ids, list) else isinstance(ids, Placeholder)


def _decode(_: object, original: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
    ids = next(filter(_is_unknown, [*args, *kwargs.values()]), None)
    if ids is None:
        return original(tokenizer, *args, **kwargs)
    return [TEXT] * len(ids) if isinstance(ids, list) and isinstance(ids[0], list) else TEXT


for _class, _names in _DECODERS.items():
    with suppress(ImportError):
        _package, _, _name = _class.partition(".")
        replaces(getattr(import_module(_package), _name), _names)(_decode)
