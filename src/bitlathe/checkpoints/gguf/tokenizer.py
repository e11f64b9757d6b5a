"""A GGUF vocabulary as the tokenizer.json that splits text as llama.cpp does."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Final, TypeAlias

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.splitters import SPLITTERS
from bitlathe.locks import cached_property

Json: TypeAlias = dict[str, Any]

_SPACE: Final = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's.
_LONGEST_PIECE: Final = 512  # The most that its trainer allows.
_ROLES: Final = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_STOP_ROLES: Final = ("eos", "eot", "eom")
# A file has room for one eos and often omits the others, so llama.cpp also knows them by their text.
_STOP_TEXTS: Final = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"}


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


@dataclass(frozen=True)
class Vocabulary:
    settings: Config  # The keys under `tokenizer.ggml`.

    @property
    def exists(self) -> bool:
        return "tokens" in self.settings

    def special_tokens(self) -> dict[str, str]:
        return {name: self._tokens[token] for name, role in _ROLES.items() if (token := self._role(role)) is not None}

    def stop_tokens(self) -> list[int]:
        named = (token for role in _STOP_ROLES if (token := self._role(role)) is not None)
        return sorted({*named, *(token for text, token in self._ids(Kind.CONTROL).items() if text in _STOP_TEXTS)})

    def tokenizer(self) -> Json:
        self.settings.require("remove_extra_whitespaces", False)
        self.settings.require("precompiled_charsmap", None, [])
        models: dict[str, Callable[[], Json]] = {"gpt2": self._byte_level, "llama": self._sentence_piece}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": token, "content": text, "special": self._kinds[token] != Kind.USER_DEFINED, **flags}
            for text, token in self._ids(Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED).items()
        ]
        return {"version": "1.0", "added_tokens": added, **self.settings.choose("model", models)()}

    def _byte_level(self) -> Json:
        splitter = self.settings.choose("pre", SPLITTERS)
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splitter.patterns
        ]
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
            "model": self._bpe(self.settings.items("merges", str), ignore_merges=splitter.prefers_whole_words),
            "post_processor": self._ends(adds_bos=splitter.adds_bos),
            "decoder": as_bytes,
        }

    def _sentence_piece(self) -> Json:
        """It joins the neighbours that make the best-scoring piece: BPE, with a merge for each cut of each piece."""
        scores, pieces = self.settings.items("scores", float, len(self._tokens)), self._ids(Kind.NORMAL)
        cuts = [
            (-scores[token], -at, piece[:at], piece[at:])  # A tie goes to the left, which then grows first.
            for piece, token in pieces.items()
            for at in range(1, min(len(piece), _LONGEST_PIECE))
            if piece[:at] in pieces and piece[at:] in pieces
        ]
        merges = [(left, right) for _, _, left, right in sorted(cuts)]
        encode: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decode: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decode += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self.settings.flag("add_space_prefix", True):
            encode.append({"type": "Prepend", "prepend": _SPACE})
            decode.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": encode},
            "model": self._bpe(merges, byte_fallback=True, unk_token=next(iter(self._ids(Kind.UNKNOWN)), None)),
            "post_processor": self._ends(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decode},
        }

    def _bpe(self, merges: list[Any], **options: Any) -> Json:
        used = {text: token for token, text in enumerate(self._tokens) if self._kinds[token] != Kind.UNUSED}
        return {"type": "BPE", "vocab": used, "merges": merges, **options}

    def _ends(self, adds_bos: bool) -> Json:
        """What goes around a raw prompt."""
        defaults = {"bos": adds_bos and "bos_token_id" in self.settings, "eos": False}
        ends = {
            role: self.settings.index(f"{role}_token_id", len(self._tokens))
            for role, default in defaults.items()
            if self.settings.flag(f"add_{role}_token", default)
        }
        before, after = ([{"SpecialToken": {"id": role, "type_id": 0}}] * (role in ends) for role in defaults)
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [*before, first, *after],
            "pair": [*before, first, second, *after],
            "special_tokens": {role: {"id": role, "ids": [n], "tokens": [self._tokens[n]]} for role, n in ends.items()},
        }

    def _role(self, role: str) -> int | None:
        key = f"{role}_token_id"
        return self.settings.index(key, len(self._tokens)) if key in self.settings else None

    def _ids(self, *kinds: Kind) -> dict[str, int]:
        return {self._tokens[token]: token for token, kind in enumerate(self._kinds) if kind in kinds}

    @cached_property
    def _tokens(self) -> list[str]:
        return self.settings.items("tokens", str)

    @cached_property
    def _kinds(self) -> list[int]:
        count = len(self._tokens)
        return self.settings.items("token_type", int, count) if "token_type" in self.settings else [Kind.NORMAL] * count
