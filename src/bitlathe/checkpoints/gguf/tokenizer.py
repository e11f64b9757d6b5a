"""A GGUF vocabulary as the tokenizer.json that splits text as llama.cpp does."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Final, TypeAlias

from bitlathe.checkpoints.checkpoint import GGUF_CLASS
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.splitters import GENERIC, SPLITTERS
from bitlathe.locks import cached_property

Json: TypeAlias = dict[str, Any]

SPACE: Final = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's.
_LONGEST_PIECE: Final = 512  # The most that its trainer allows.
_ROLES: Final = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCE_PIECE_ROLES: Final = {"unknown": 0, "bos": 1, "eos": 2}  # Unless the file says.
# llama.cpp stops at the token of each of these roles. If the file names none, it takes one with such a text.
_STOP_ROLES: Final = {
    **dict.fromkeys(("eos", "eot", "eom"), ()),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# It also stops at every token with one of these texts, whatever its type.
_STOP_TEXTS: Final = frozenset(
    {"</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>"}
    | {"<EOT>", "_<EOT>", "[EOT]", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|im_end|>", "<|ifm|im_end|>"}
    | {"<end_of_turn>", "<end_of_utterance>", "<turn|>", "[e~["}
    | {"<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"}
)
# But not at the first of these texts, in a vocabulary that has the rest.
_NOT_STOPS: Final = (
    *(("<|end|>", call, last) for call in ("<|call|>", "<|calls|>") for last in ("<|return|>", "<|flush|>")),
    *(("</s>", marker) for marker in ("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="')),
)
# Gemma 4's special tokens, which the converter marks as user-defined so that llama.cpp prints them.
_GEMMA4_MARKERS: Final = frozenset(
    {'<|"|>', "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"}
)
_GEMMA_PRE_TOKENIZERS: Final = ("gemma4", "granite-embed-multi-311m")  # With these, the model `gpt2` is Gemma's.
_PHI3_KEEP_SPACES: Final = ("<unk>", "<s>", "<|endoftext|>")


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


@dataclass(frozen=True)
class Vocabulary:
    settings: Config  # The keys under `tokenizer.ggml`.
    architecture: str | None = None

    @property
    def exists(self) -> bool:
        return "tokens" in self.settings

    def tokenizer_config(self) -> dict[str, str]:
        named = {name: self._tokens[token] for name, role in _ROLES.items() if (token := self._role(role)) is not None}
        return {"tokenizer_class": GGUF_CLASS, **named}

    def stop_tokens(self) -> list[int]:
        named = (token for role in _STOP_ROLES if (token := self._role(role)) is not None)
        return sorted({*named, *self._stops_by_text})

    def tokenizer(self) -> Json:
        self.settings.require("remove_extra_whitespaces", False)
        self.settings.require("precompiled_charsmap", None, [])
        self.settings.require("normalizer.lowercase", False)
        self.settings.require("normalizer.strip_accents", False)
        models: dict[str, Callable[[], Json]] = {
            "gpt2": self._gemma if self._is_gemma else self._byte_level,
            "llama": self._sentence_piece,
            "gemma4": self._gemma,
        }
        steps = self.settings.choose("model", models)()
        if self.settings.flag("normalizer.nfc", False):
            steps["normalizer"]["normalizers"].insert(0, {"type": "NFC"})
        return {"version": "1.0", "added_tokens": self._added_tokens(), **steps}

    def _added_tokens(self) -> list[Json]:
        """The tokens that are found in a text before it is split. Phi-3's take the white space that follows them."""
        strips = self.architecture == "phi3" and self.settings.values.get("model") == "llama"
        return [
            {
                "id": token,
                "content": text,
                "special": self._kinds[token] != Kind.USER_DEFINED or (self._is_gemma and text in _GEMMA4_MARKERS),
                "rstrip": strips and text not in _PHI3_KEEP_SPACES,
                **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
            }
            for text, token in self._ids(Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED).items()
        ]

    def _byte_level(self) -> Json:
        if "pre" not in self.settings:
            warnings.warn(
                f"{self.settings.source} has no {self.settings.spell('pre')}, so its text is split by a generic rule, "
                "which may make the model worse. Convert it again, with a current llama.cpp.",
                stacklevel=1,
            )
        splitter = self.settings.with_defaults({"pre": GENERIC}).choose("pre", SPLITTERS)
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splitter.patterns
        ]
        return {
            "normalizer": {"type": "Sequence", "normalizers": []},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
            "model": self._bpe(self.settings.items("merges", str), ignore_merges=splitter.prefers_whole_words),
            "post_processor": self._ends(adds_bos=splitter.adds_bos),
            "decoder": as_bytes,
        }

    def _sentence_piece(self) -> Json:
        """SentencePiece, which joins the best-scoring neighbours, as BPE with a merge for each cut of each piece."""
        scores, pieces = self.settings.items("scores", float, len(self._tokens)), self._ids(Kind.NORMAL)
        cuts = [
            (-scores[token], -at, piece[:at], piece[at:])  # A tie goes to the left, which then grows first.
            for piece, token in pieces.items()
            for at in range(1, min(len(piece), _LONGEST_PIECE))
            if piece[:at] in pieces and piece[at:] in pieces
        ]
        return self._character_level([(left, right) for _, _, left, right in sorted(cuts)], adds_space=True)

    def _gemma(self) -> Json:
        return self._character_level(self.settings.items("merges", str), adds_space=False)

    def _character_level(self, merges: list[Any], adds_space: bool) -> Json:
        """BPE over the characters of a whole text, in which a character that has no token is spelled in bytes."""
        encode: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
        decode: list[Json] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
        decode += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        scheme = self.settings.require("metaspace.prepend_scheme", None, "first", "always", "never")
        pre_tokenizer = None
        if scheme != "never" and self.settings.flag("add_space_prefix", adds_space or scheme is not None):
            if scheme:
                pre_tokenizer = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
            else:
                encode.append({"type": "Prepend", "prepend": SPACE})
            decode.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": encode},
            "pre_tokenizer": pre_tokenizer,
            "model": self._bpe(merges, byte_fallback=True, unk_token=next(iter(self._ids(Kind.UNKNOWN)), None)),
            "post_processor": self._ends(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decode},
        }

    def _bpe(self, merges: list[Any], **options: Any) -> Json:
        used = {text: token for token, text in enumerate(self._tokens) if self._kinds[token] != Kind.UNUSED}
        return {"type": "BPE", "vocab": used, "merges": merges, **options}

    def _ends(self, adds_bos: bool) -> Json:
        """The post-processor, which puts BOS and EOS around a raw prompt if the file asks for them."""
        defaults = {"bos": adds_bos and self._role("bos") is not None, "eos": False}
        # Early files of Gemma 4 deny the BOS that it needs, so llama.cpp too overrides them.
        needed = {"bos"} if self._is_gemma and defaults["bos"] else ()
        ends = {
            role: self._roles.index(f"{role}_token_id", len(self._tokens))
            for role, default in defaults.items()
            if self.settings.flag(f"add_{role}_token", default) or role in needed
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
        return self._roles.index(key, len(self._tokens)) if key in self._roles else None

    @cached_property
    def _roles(self) -> Config:
        usual = _SENTENCE_PIECE_ROLES if self.settings.values.get("model") == "llama" else {}
        return self.settings.with_defaults({f"{role}_token_id": token for role, token in usual.items()})

    @cached_property
    def _stops_by_text(self) -> set[int]:
        present = set(self._tokens)
        texts = set(_STOP_TEXTS & present) - {text for text, *others in _NOT_STOPS if present.issuperset(others)}
        for role, usual in _STOP_ROLES.items():
            if self._role(role) is None:
                texts.update([text for text in usual if text in present][:1])
        return {token for token, text in enumerate(self._tokens) if text in texts}

    def _ids(self, *kinds: Kind) -> dict[str, int]:
        return {self._tokens[token]: token for token, kind in enumerate(self._kinds) if kind in kinds}

    @property
    def _is_gemma(self) -> bool:
        """Whether it has Gemma's merges, and not the scores of Gemma's SentencePiece model."""
        model, pre = map(self.settings.values.get, ("model", "pre"))
        return model == "gemma4" or (model == "gpt2" and pre in _GEMMA_PRE_TOKENIZERS)

    @cached_property
    def _tokens(self) -> list[str]:
        tokens = self.settings.items("tokens", str)
        # The converter may put plain spaces in Gemma's added tokens, and leave the merges that make them as they were.
        return [text.replace(" ", SPACE) for text in tokens] if self._is_gemma else tokens

    @cached_property
    def _kinds(self) -> list[int]:
        """Each token's type. As in llama.cpp, one that ends a text by its spelling is always a control token."""
        count = len(self._tokens)
        kinds: list[int] = (
            self.settings.items("token_type", int, count) if "token_type" in self.settings else [Kind.NORMAL] * count
        )
        for token in self._stops_by_text:
            kinds[token] = Kind.CONTROL
        return kinds
