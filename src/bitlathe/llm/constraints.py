"""Structured output. A constraint becomes a grammar, from which llguidance tells the tokens that may come next."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final

import numpy as np
from numpy.typing import NDArray

from bitlathe.errors import BitlatheError
from bitlathe.llm.schemas import check_schema, check_size, narrowed

if TYPE_CHECKING:
    import llguidance

_ANY_TEXT: Final = r"/(?s:.*)/"
# Free white space would let a model go on for ever, and would leave few tokens forced.
_JSON_STYLE: Final = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True, slots=True)
class Constraint:
    """What an answer must be: JSON that fits a schema, a match of a regular expression, or one of some texts."""

    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None

    @staticmethod
    def of(json_schema: Any, regex: Any = None, choices: Any = None) -> "Constraint | None":
        """From a user's arguments, of which at most one is given. A schema may be a Pydantic model."""
        if (given := sum(each is not None for each in (json_schema, regex, choices))) > 1:
            raise BitlatheError("a JSON schema, a regular expression and choices exclude each other. Give one.")
        if hasattr(json_schema, "model_json_schema"):
            json_schema = json_schema.model_json_schema()
        if json_schema is not None:
            check_schema(json_schema, "the JSON schema")
        if not isinstance(regex, str | None):
            raise BitlatheError(f"regex is {regex!r:.80}. Use a string.")
        is_list = isinstance(choices, list | tuple) and choices and all(isinstance(c, str) and c for c in choices)
        if not (choices is None or is_list):
            raise BitlatheError(f"choices is {choices!r:.80}. Use a list of strings, none of them empty.")
        check_size(regex or choices, "the constraint")
        return Constraint(json_schema, regex, choices) if given else None

    def rule(self, grammar: "Grammar") -> str:
        if self.json_schema is not None:
            return grammar.json(self.json_schema)
        return grammar.regex(self.regex) if self.regex is not None else grammar.choice(self.choices or ())


class Grammar:
    """Writes a grammar in llguidance's dialect of Lark. Each method gives an expression for use in a later rule."""

    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the tokens that no text can spell."""
        self._special, self._rules = special, list[str]()
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")

    def rule(self, *alternatives: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'r{len(self._rules)}')}{options}: {' | '.join(alternatives)}")
        return name

    def literal(self, text: str) -> str:
        """Match our own text, in which a special token's spelling is that token."""
        pieces = enumerate(self._splitter.split(text))
        return " ".join(f"<[{self._special[piece]}]>" if at % 2 else _quoted(piece) for at, piece in pieces if piece)

    def choice(self, texts: Iterable[str]) -> str:
        """Match one of a user's texts, in which a special token's spelling stays text."""
        return self._terminal(" | ".join(map(_quoted, texts)))

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        return self._terminal(f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""')

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps({**narrowed(schema), 'x-guidance': _JSON_STYLE})}")

    def text(self, without: str) -> str:
        """Any text that does not hold `without`."""
        return self._terminal(f"{_ANY_TEXT} & ~({_ANY_TEXT} {_quoted(without)} {_ANY_TEXT})")

    def until(self, end: str, shown: str | None = None) -> str:
        """Any text up to and including the first `end`. A reader sees `end` as `shown`, if that is given."""
        plain, *_ = self._splitter.split(end)
        if not plain:
            return f"{self.text(shown or end)} {self.literal(end)}"
        return f"{self.rule(f'{_ANY_TEXT} {_quoted(plain)}', options='[lazy]')} {self.literal(end.removeprefix(plain))}"

    def source(self, start: str) -> str:
        return "\n".join((f"start: {start}", *self._rules))

    def _terminal(self, body: str) -> str:
        self._rules.append(f"{(name := f'T{len(self._rules)}')}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Guide:
    """Follows one sequence through a grammar."""

    def __init__(self, matcher: "llguidance.LLMatcher") -> None:
        self._matcher = matcher

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy())

    @property
    def failure(self) -> BitlatheError | None:
        if not self._matcher.is_error():
            return None
        line = self._matcher.get_error().strip().partition("\n")[0]
        reason = re.sub(r"^at \d+\(\d+\): ", "", line)  # A place in our grammar, which the user never sees.
        return BitlatheError(f"the constraint cannot be followed: {reason:.300}. Mend or simplify it.")

    def masked(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.where(np.unpackbits(bits, count=len(logits), bitorder="little").view(bool), logits, -np.inf)

    def advance(self, token: int) -> bool:
        """Take a token, and tell whether the grammar then allows no other."""
        return self._matcher.consume_token(token) and self._matcher.is_stopped()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def allowed(self, draft: list[int]) -> list[int]:
        return draft[: self._matcher.validate_tokens(draft)]


class _Vocabulary:
    """A tokenizer as llguidance takes one. Its own would turn forced text that spells a special token into that."""

    def __init__(self, plain: "llguidance.LLTokenizer", special: Iterable[int]) -> None:
        self._plain, self._special = plain, frozenset(special)
        self.eos_token_id, self.bos_token_id, self.special_token_ids = plain.eos_token, None, sorted(self._special)
        self.tokens = [plain.decode_bytes([token]) for token in range(plain.vocab_size)]

    def __call__(self, text: bytes) -> list[int]:
        tokens: list[int] = []
        for token in self._plain.tokenize_bytes(text):
            letters = self.tokens[token].decode() if token in self._special else ""
            tokens += [each for letter in letters for each in self._plain.greedy_tokenize(letter)] or [token]
        return tokens


class Guides:
    """Makes the guides for one vocabulary, from the JSON of its tokenizer."""

    def __init__(self, tokenizer: str, added: Mapping[int, str], size: int, end_tokens: Iterable[int]) -> None:
        import llguidance  # Only for those who ask, since every import delays the first token.

        try:
            plain = llguidance.LLTokenizer(tokenizer, size, sorted(end_tokens) or None)
        except ValueError as error:
            raise BitlatheError(f"this model's tokenizer cannot be constrained ({error}). Leave that out.") from error
        self._special = {text: token for token, text in added.items() if plain.is_special_token(token)}
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(plain, self._special.values()))
        self._tokens = llguidance.LLTokenizer(vocabulary, eos_token=plain.eos_tokens)

    def grammar(self) -> Grammar:
        return Grammar(self._special)

    def guide(self, source: str) -> Guide:
        from llguidance import LLMatcher, LLParserLimits

        guide = Guide(
            matcher := LLMatcher(self._tokens, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        )
        matcher.compute_bitmask()  # Here, and not in a step, since the first takes longest.
        if failure := guide.failure:
            raise failure
        return guide
