"""Text to token ids and back."""

import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from bitlathe.checkpoints.checkpoint import TOKENIZER, Checkpoint
from bitlathe.errors import BitlatheError, ModelError
from bitlathe.llm.chat import ChatTemplate, checked_messages


class Tokenizer:
    """Its files are read when they are first needed, so a model without them still takes token ids."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @property
    def exists(self) -> bool:
        return self._checkpoint.has(TOKENIZER)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._checkpoint)

    def encode(self, text: str) -> list[int]:
        """A raw prompt, in which special tokens may be spelled out."""
        return _ids(self._backend, text, add_special_tokens=True)

    def encode_document(self, text: str) -> tuple[list[int], list[int]]:
        """The tokens that start every prompt, and those of a text in which a special token is just its letters."""
        probe = self._backend.encode("a", add_special_tokens=True)
        return list(probe.ids[: [*probe.special_tokens_mask, 0].index(0)]), _ids(self._literal, text, False)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Only the template can produce special tokens: in a message, `<|im_end|>` is just text."""
        added = self._backend.get_added_tokens_decoder()
        special = {token.content: number for number, token in added.items() if token.special}
        pattern = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")
        mark = uuid.uuid4().hex  # Breaks up a spelled-out token while the template runs.
        marked = [
            {**message, "content": pattern.sub(lambda found: mark.join(found[0]), message["content"])}
            for message in checked_messages(messages)
        ]
        text = self.template.render(marked)
        if mark not in text:
            return _ids(self._backend, text, add_special_tokens=False)
        ids: list[int] = []
        for piece in pattern.split(text):
            ids += [special[piece]] if piece in special else _ids(self._literal, piece.replace(mark, ""), False)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=True))

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text of `ids` as they come, never splitting a character."""
        shown: list[int] = []  # The last piece's ids. They decide such things as the next piece's leading space.
        pending: list[int] = []
        for token in ids:
            pending.append(token)
            piece = self._continuation(shown, pending)
            if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                shown, pending = pending, []
        yield self._continuation(shown, pending)

    def _continuation(self, shown: list[int], pending: list[int]) -> str:
        before, after = self.decode(shown), self.decode(shown + pending)
        # With byte fallback, one invalid byte spoils the whole run of bytes that it is in, shown or not.
        return after.removeprefix(before) if after.startswith(before) else self.decode(pending)

    @cached_property
    def _backend(self) -> Any:
        return self._load()

    @cached_property
    def _literal(self) -> Any:
        backend = self._load()
        backend.encode_special_tokens = True
        return backend

    def _load(self) -> Any:
        text, origin = self._checkpoint.text(TOKENIZER), self._checkpoint.origin(TOKENIZER)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"{origin} is cut off or damaged ({error}). Download it again.") from error
        backend.no_truncation()
        backend.no_padding()
        return backend


def _ids(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        found = text[error.start]
        raise BitlatheError(f"the prompt is not valid Unicode: it holds {found!a}. Pass it as UTF-8.") from error
    return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
