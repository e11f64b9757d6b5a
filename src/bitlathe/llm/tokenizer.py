"""Text to token ids and back."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Final

from tokenizers import AddedToken

from bitlathe.checkpoints.checkpoint import TOKENIZER, Checkpoint
from bitlathe.errors import BitlatheError
from bitlathe.llm.chat import ChatTemplate, checked_messages
from bitlathe.llm.tokenizer_config import Configured, load_tokenizer
from bitlathe.locks import cached_property

_LONG_TEXT: Final = 10_000  # Characters, which take a few milliseconds.
_SECRET: Final = uuid.uuid4().hex
_INVALID: Final = "\N{REPLACEMENT CHARACTER}"
# A byte-level vocabulary spells a printable byte as itself, and the others, in order, as the letters after 255.
_UNPRINTABLE: Final = (*range(33), *range(127, 161), 173)
_BYTES: Final = {chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b): bytes([b]) for b in range(256)}


class ChatPrompt(list[int]):
    """Token ids after which an answer starts a text of its own. Any other prompt's text is continued."""


class Tokenizer:
    """A model's tokenizer and chat template. They are parsed lazily, so a model without them still takes token ids."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @property
    def exists(self) -> bool:
        return self._checkpoint.has(TOKENIZER)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._checkpoint, self._configured.named_tokens if self.exists else {})

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The id of the tokenizer's `eos_token`, if it has one."""
        text = self._configured.named_tokens.get("eos_token") if self.exists else None
        return frozenset([self._configured.backend.token_to_id(text)] if text else [])

    def is_special(self, token: int) -> bool:
        """Whether a token is special, and so left out by `decode`."""
        return token in self._special

    def encode(self, text: str) -> list[int]:
        """Tokenise a raw prompt, in which special tokens may be spelled out."""
        return _ids(self._backend, text, add_special_tokens=True)

    def encode_document(self, text: str) -> tuple[list[int], list[int]]:
        """The tokens that start every prompt, and those of a text in which a special token is just its letters."""
        probe = self._backend.encode("a", add_special_tokens=True)
        return list(probe.ids[: [*probe.special_tokens_mask, 0].index(0)]), _ids(self._literal, text, False)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> ChatPrompt:
        """Render and tokenise a chat. Only the template makes special tokens: in a message, `<|im_end|>` is text."""
        pattern = self._special_pattern
        mark = uuid.uuid4().hex  # Breaks up a spelled-out token while the template runs.

        def marked(value: Any) -> Any:
            match value:
                case str():
                    return pattern.sub(lambda found: mark.join(found[0]), value)
                case Mapping():
                    return {marked(key): marked(each) for key, each in value.items()}
                case list() | tuple():
                    return [marked(each) for each in value]
            return value

        text = self.template.render(marked(checked_messages(messages)))
        if mark not in text:
            return ChatPrompt(_ids(self._backend, text, add_special_tokens=False))
        # The text is encoded whole, since a token's neighbours decide such things as a leading space.
        numbers = {token.content: number for number, token in self._special.items()}
        text = pattern.sub(lambda found: _alias(numbers[found[0]]), text).replace(mark, "")
        (encoding,) = self._literal.encode_batch([_checked_text(text)], add_special_tokens=False)
        # An alias's own id cannot tell it: in a vocabulary with gaps, another token may have the same.
        originals = {_alias(number): number for number in self._special}
        return ChatPrompt(map(originals.get, map(str.strip, encoding.tokens), encoding.ids))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=True))

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token adds in the midst of a text, which may be part of a character."""
        once, twice = (self._backend.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if _INVALID not in twice:
            return str(twice[len(once) :]).encode()
        spelling = self._backend.id_to_token(token)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte[1])
        return b"".join(_BYTES.get(letter) or letter.encode() for letter in spelling)

    @cached_property
    def _special(self) -> dict[int, Any]:
        """Each special token's `AddedToken`, by its id."""
        return {number: token for number, token in self._backend.get_added_tokens_decoder().items() if token.special}

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        spellings = sorted((token.content for token in self._special.values()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @cached_property
    def _configured(self) -> Configured:
        return load_tokenizer(self._checkpoint)

    @property
    def _backend(self) -> Any:
        return self._configured.backend

    @cached_property
    def _literal(self) -> Any:
        """A backend to which a special token's spelling is plain text. It knows each by an alias instead."""
        backend = load_tokenizer(self._checkpoint).backend
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                AddedToken(_alias(number), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for number, token in self._special.items()
            ]
        )
        return backend


class TextStream:
    """The text of tokens as they come, never splitting a character."""

    def __init__(self, tokenizer: Tokenizer, is_midway: bool = False) -> None:
        """With `is_midway`, the text continues another, and keeps the leading space that some tokenizers drop."""
        self._decode = tokenizer.decode
        # The last piece's tokens. They decide such things as the next one's leading space.
        self._shown = tokenizer.encode("a") if is_midway else []
        self._pending: list[int] = []

    def add(self, tokens: Sequence[int], is_last: bool = False) -> str:
        self._pending += tokens
        before, after = self._decode(self._shown), self._decode(self._shown + self._pending)
        # With byte fallback, one invalid byte spoils the whole run of bytes that it is in, shown or not.
        piece = after.removeprefix(before) if after.startswith(before) else self._decode(self._pending)
        if not is_last and (not piece or piece.endswith(_INVALID)):
            return ""
        self._shown, self._pending = self._pending, []
        return piece


def _alias(token: int) -> str:
    """A spelling for a special token that no user can guess."""
    return f"<{_SECRET}:{token}>"


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        found = text[error.start]
        raise BitlatheError(f"the prompt is not valid Unicode: it holds {found!a}. Pass it as UTF-8.") from error
    return text


def _ids(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    if len(_checked_text(text)) < _LONG_TEXT:
        return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
    # This form lets other Python threads run meanwhile, but it starts threads of its own.
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
