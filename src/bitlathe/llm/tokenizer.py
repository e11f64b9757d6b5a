"""Text to token ids and back."""

import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

from tokenizers import AddedToken

from bitlathe.checkpoints.checkpoint import TOKENIZER, Checkpoint
from bitlathe.errors import BitlatheError
from bitlathe.llm.chat.messages import checked_messages
from bitlathe.llm.chat.reasoning import CLOSE, OPEN, PLAIN, SPECIAL, Marks, Reasoning, Thinking, without_reasoning
from bitlathe.llm.chat.replies import ReplyForm
from bitlathe.llm.chat.template import PLAIN_CHAT, ChatOptions, ChatTemplate
from bitlathe.llm.constraints import Guides
from bitlathe.llm.tokenizer_config import Configured, load_tokenizer
from bitlathe.locks import cached_property

_LONG_TEXT: Final = 10_000  # Characters, which take a few milliseconds.
# DeepSeek's markers of turns are not flagged as special, and nor are Gemma's in some GGUF files.
_MARKER: Final = re.compile(r"<\|.+\|>|<\uff5c.+\uff5c>|<(start|end)_of_turn>")
_SECRET: Final = uuid.uuid4().hex
INVALID: Final = "\N{REPLACEMENT CHARACTER}"
# A byte-level vocabulary spells a printable byte as itself, and the others, in order, as the letters after 255.
_UNPRINTABLE: Final = (*range(33), *range(127, 161), 173)
_BYTES: Final = {chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b): bytes([b]) for b in range(256)}


class Prompt(list[int]):
    """Token ids, with what is known of the reply to them."""

    def __init__(
        self, tokens: Iterable[int], form: ReplyForm | None = None, is_midway: bool = True, ends: Iterable[int] = ()
    ) -> None:
        """A reply that `is_midway` continues a text. `ends` are tokens that end it, beside the model's usual ones."""
        super().__init__(tokens)
        self.form, self.is_midway, self.ends = form, is_midway, frozenset(ends)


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

    @cached_property
    def reasoning(self) -> Reasoning:
        """How the model marks its reasoning, if it has any."""

        def is_known(mark: str) -> bool:
            return any(self.is_special(token) and self._is_reserved(token) for token in self.encode(mark, False)[:1])

        return next((each for each in SPECIAL if all(map(is_known, each.shown))), PLAIN)

    @cached_property
    def reasoning_marks(self) -> Marks:
        """The marks of reasoning that are made with special tokens, and the tokens that are shown for each."""
        shown = {} if self.reasoning is PLAIN else self.reasoning.shown
        return {tuple(self.encode(mark, False)): self.encode(text, False) for mark, text in shown.items()}

    def token_id(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)  # type: ignore[no-any-return]

    def guides(self, size: int, end_tokens: Iterable[int]) -> Guides:
        """The maker of constraints' guides, for a model with logits for `size` tokens."""
        added = {token: each.content for token, each in self._backend.get_added_tokens_decoder().items()}
        return Guides(self._backend.to_str(), added, max(size, self._backend.get_vocab_size()), end_tokens)

    def is_special(self, token: int) -> bool:
        """Whether a token is special, and so left out by `decode`."""
        return token in self._markers and self._markers[token].special

    def encode(self, text: str, adds_special: bool = True) -> list[int]:
        """Tokenise a raw prompt, in which special tokens may be spelled out. `adds_special` adds any BOS or EOS."""
        return _ids(self._backend, text, adds_special)

    def encode_document(self, text: str) -> tuple[list[int], list[int]]:
        """The tokens that start every prompt, and those of a text in which a special token is just its letters."""
        probe = self._backend.encode("a", add_special_tokens=True)
        ids = [each for token in _ids(self._literal, text, False) for each in self._as_text(token)]
        return list(probe.ids[: [*probe.special_tokens_mask, 0].index(0)]), ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: ChatOptions = PLAIN_CHAT,
        check: Callable[[str], None] | None = None,
    ) -> Prompt:
        """Render and tokenise a chat. Only the template makes special tokens: in a message, `<|im_end|>` is text.

        `check` gets the rendered text before it is tokenised, and may refuse it by raising.
        """
        pattern, numbers = self._marker_pattern, self._marker_ids
        mark = str(uuid.uuid4().int)  # It has no letters, whose case a template might change.

        def hidden(value: Any) -> Any:
            """The value with a placeholder for each special token that it spells."""
            match value:
                case str():
                    return pattern.sub(lambda found: f"{mark}{numbers[found[0]]}.", value)
                case Mapping():
                    return {hidden(key): hidden(each) for key, each in value.items()}
                case list() | tuple():
                    return [hidden(each) for each in value]
            return value

        continued = options.continued(checked := checked_messages(messages))
        for answer in (each for each in checked if each["role"] == "assistant" and self.reasoning_marks):
            answer["content"] = without_reasoning(answer["content"])  # The template would drop only its own marks.
        try:
            tools = options.tools and replace(options.tools, definitions=hidden(options.tools.definitions))
            text = self.template.render(
                hidden(checked), ChatOptions(tools, hidden(options.variables), options.continues)
            )
        except RecursionError as error:
            raise BitlatheError("the chat has a value that is nested too deeply. Flatten it.") from error
        pieces = re.split(rf"{mark}([0-9]+)\.", text)
        if check:
            check("".join(self._markers[int(each)].content if at % 2 else each for at, each in enumerate(pieces)))
        thinking, marks = self._thinking(text, continued), self.reasoning if continued is None else PLAIN
        form = ReplyForm(thinking, marks, options.tools, self.template.calls)
        return Prompt(self._encode_rendered(pieces), form, is_midway=bool(continued))

    def _thinking(self, prompt: str, continued: str | None) -> Thinking:
        marks, end = self.reasoning, prompt.rstrip()
        if continued:
            is_open = continued.lstrip().startswith(OPEN) and CLOSE not in continued
            return Thinking.BEGUN if is_open else Thinking.OVER
        if end.endswith(marks.opening):
            return Thinking.BEGUN
        can_think = marks is not PLAIN or OPEN in self.template.source or self.token_id(OPEN) is not None
        return Thinking.POSSIBLE if can_think and (marks.answers or not end.endswith(marks.closing)) else Thinking.OVER

    def _encode_rendered(self, pieces: list[str]) -> list[int]:
        """Tokenise a rendered chat. Odd pieces are the ids of special tokens that a message spelled as text."""
        pattern, numbers = self._marker_pattern, self._marker_ids
        if len(pieces) == 1:
            ids = _ids(self._backend, pieces[0], add_special_tokens=False)
            # The normaliser can turn other characters into a special token's.
            if Counter(filter(self._is_reserved, ids)) <= Counter(numbers[each] for each in pattern.findall(pieces[0])):
                return ids
        # The text is encoded whole, since a token's neighbours decide such things as a leading space.
        pieces[::2] = (pattern.sub(lambda found: _alias(numbers[found[0]]), piece) for piece in pieces[::2])
        pieces[1::2] = (self._markers[int(number)].content for number in pieces[1::2])
        (encoding,) = self._literal.encode_batch([_checked_text("".join(pieces))], add_special_tokens=False)
        # An alias's own id cannot tell it: in a vocabulary with gaps, another token may have the same.
        originals = {_alias(number): [number] for number in self._markers}
        tokens = zip(map(str.strip, encoding.tokens), encoding.ids, strict=True)
        return [each for text, token in tokens for each in originals.get(text) or self._as_text(token)]

    def spellings(self) -> dict[int, str]:
        """The spelling of each of the vocabulary's own tokens, without any that were added to it."""
        added = self._backend.get_added_tokens_decoder()
        return {token: text for text, token in self._backend.get_vocab(False).items() if token not in added}

    def decode(self, ids: Sequence[int], spells_special: bool = False) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=not spells_special))

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token adds in the midst of a text, which may be part of a character."""
        once, twice = (self._backend.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if INVALID not in twice:
            return str(twice[len(once) :]).encode()
        spelling = self._backend.id_to_token(token)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte[1])
        return b"".join(_BYTES.get(letter) or letter.encode() for letter in spelling)

    def _as_text(self, token: int) -> list[int]:
        """A token that was made of plain text or, if it is special, ordinary tokens for the same characters.

        The vocabulary holds special tokens too, so its merges can reach one, and a single character needs no merge.
        """
        if not self._is_reserved(token):
            return [token]
        model, ids = self._backend.model, []
        for letter in self._markers[token].content:
            whole, in_bytes = model.token_to_id(letter), [model.token_to_id(f"<0x{b:02X}>") for b in letter.encode()]
            # In a byte-level vocabulary, a special token of one byte is that byte's only spelling.
            ids += in_bytes if (whole is None or whole in self._markers) and None not in in_bytes else [whole]
        return [each for each in ids if each is not None]

    def _is_reserved(self, token: int) -> bool:
        """Whether a token is a marker, and not the one that stands for a character with no token."""
        return token in self._markers and self._markers[token].content != self._unknown

    @cached_property
    def _unknown(self) -> str | None:
        return getattr(self._backend.model, "unk_token", self._configured.named_tokens.get("unk_token"))

    @cached_property
    def _markers(self) -> dict[int, Any]:
        """The `AddedToken`s that no message can spell, by their ids: the special ones, and those that look so."""
        added = self._backend.get_added_tokens_decoder()
        return {number: token for number, token in added.items() if token.special or _MARKER.fullmatch(token.content)}

    @cached_property
    def _marker_ids(self) -> dict[str, int]:
        return {token.content: number for number, token in self._markers.items()}

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        spellings = sorted(self._marker_ids, key=len, reverse=True)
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
        backend.add_special_tokens([token.content for token in self._markers.values() if not token.special])
        backend.add_tokens(
            [
                AddedToken(_alias(number), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for number, token in self._markers.items()
            ]
        )
        return backend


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
