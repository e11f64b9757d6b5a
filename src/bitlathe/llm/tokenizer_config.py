"""tokenizer_config.json and the files beside it, applied on top of tokenizer.json as transformers 5 applies them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from bitlathe.checkpoints.checkpoint import ADDED_TOKENS, EXTRA_TOKENS, GGUF_CLASS, TOKENIZER, Checkpoint
from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.splitters import SPLITTERS
from bitlathe.checkpoints.gguf.tokenizer import SPACE
from bitlathe.errors import ModelError

_ROLES: Final = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS: Final = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True, slots=True)
class Configured:
    backend: Any  # A `tokenizers.Tokenizer`.
    named_tokens: Mapping[str, str]  # Such as `eos_token`, by which a chat template knows them.


def _gpt2(backend: Any, settings: Config) -> None:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.flag("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()


def _gpt_neox(backend: Any, settings: Config) -> None:
    _gpt2(backend, settings)
    backend.normalizer, backend.post_processor = normalizers.NFC(), None


def _qwen(splitter: str, backend: Any, settings: Config) -> None:
    words = pre_tokenizers.Split(Regex(*SPLITTERS[splitter].patterns), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=settings.flag("add_prefix_space", False), use_regex=False)
    backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])


def _sentence_piece(backend: Any, scheme: str, strips_space: bool) -> None:
    backend.model.fuse_unk = backend.model.byte_fallback = True
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(strips_space))])


def _llama(backend: Any, settings: Config) -> None:
    """Configure a backend as `LlamaTokenizer` does. With `legacy`, a space also follows each special token."""
    adds_space = settings.flag("add_prefix_space", True)
    scheme = "always" if settings.flag("legacy", False) else "first"
    _sentence_piece(backend, scheme if adds_space else "never", strips_space=adds_space)


def _gemma(backend: Any, settings: Config) -> None:
    _sentence_piece(backend, "never", strips_space=False)
    backend.normalizer, backend.pre_tokenizer = normalizers.Replace(" ", SPACE), None
    backend.model.unk_token = _token(settings, "unk_token").content


def _code_llama(backend: Any, settings: Config) -> None:
    _sentence_piece(backend, "first" if settings.flag("add_prefix_space", True) else "never", strips_space=True)
    backend.model.unk_token, bos = (_token(settings, role).content for role in ("unk_token", "bos_token"))
    ends = [("bos", backend.token_to_id(bos))]
    backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=ends)


@dataclass(frozen=True, slots=True)
class _Class:
    """A `tokenizer_class` that keeps only the vocabulary, merges and post-processor of tokenizer.json."""

    build: Callable[[Any, Config], None]
    is_byte_level: bool
    defaults: Mapping[str, str] = field(default_factory=dict)
    resets_flags: bool = False  # Whether named and extra tokens lose their flags, such as `lstrip`.


_END: Final = "<|endoftext|>"
_GPT2_TOKENS: Final = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END)
_QWEN_TOKENS: Final = dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END)
_GEMMA_TOKENS: Final = {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}
_LLAMA_TOKENS: Final = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_CODE_LLAMA_TOKENS: Final = {
    **_LLAMA_TOKENS,
    **{f"{role}_token": f"{SPACE}<{role[:3].upper()}>" for role in ("prefix", "middle", "suffix", "eot")},
    "fill_token": "<FILL_ME>",
}
_CLASSES: Final = {
    "GPT2Tokenizer": _Class(_gpt2, True, _GPT2_TOKENS),
    "GPTNeoXTokenizer": _Class(_gpt_neox, True, _GPT2_TOKENS | {"pad_token": "<|padding|>"}),
    "Qwen2Tokenizer": _Class(partial(_qwen, "qwen2"), True, _QWEN_TOKENS, resets_flags=True),
    "Qwen3_5Tokenizer": _Class(partial(_qwen, "qwen35"), True, _QWEN_TOKENS),
    "GemmaTokenizer": _Class(_gemma, False, _GEMMA_TOKENS),
    "LlamaTokenizer": _Class(_llama, False, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": _Class(_code_llama, False, _CODE_LLAMA_TOKENS),
}


def load_tokenizer(checkpoint: Checkpoint) -> Configured:
    text, origin = checkpoint.text(TOKENIZER), checkpoint.origin(TOKENIZER)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"{origin} is cut off or damaged ({error}). Download it again.") from error
    backend.no_truncation()
    backend.no_padding()
    settings, name = checkpoint.tokenizer_settings(), checkpoint.tokenizer_class()
    if name == GGUF_CLASS:
        return Configured(backend, {role: token.content for role, token in _named_tokens(settings).items()})
    try:
        return _configure(backend, checkpoint, settings, _CLASSES.get(name))
    except (TypeError, UnicodeError) as error:  # The library's refusal of a token.
        raise ModelError(f"{settings.source} names a token that {origin} cannot take ({error}). Mend it.") from error


def _configure(backend: Any, checkpoint: Checkpoint, settings: Config, kind: _Class | None) -> Configured:
    in_file = backend.get_added_tokens_decoder()
    # Many configs name a class for another sort of vocabulary, with which it would give nonsense.
    if kind and isinstance(backend.model, tokenizers.models.BPE) and kind.is_byte_level == _is_byte_level(backend):
        settings = settings.with_defaults(kind.defaults)
        backend = _bare(backend)
        kind.build(backend, settings)
    else:
        kind = None

    named, present = _named_tokens(settings), backend.get_added_tokens_decoder().values()
    extra = _listed_tokens(settings, EXTRA_TOKENS)
    flagged = {token.content for token in (*(named[role] for role in _ROLES if role in named), *extra)}
    numbered = _numbered_tokens(checkpoint, settings, in_file, flagged)
    if not isinstance(settings.values.get(EXTRA_TOKENS), list):
        extra = _listed_tokens(settings, "additional_special_tokens")
    special = [*named.values(), *extra]
    added, names = [numbered[number] for number in sorted(numbered)], {token.content for token in named.values()}
    known = {token.content for token in (*present, *added)}
    added += (token for token in special if token.content not in known)
    for token in added:
        token.special |= token.content in names
    backend.add_tokens(added)
    if kind and kind.resets_flags:
        backend.add_tokens([AddedToken(token.content, special=True) for token in special])
    backend.encode_special_tokens = settings.flag("split_special_tokens", False)
    return Configured(backend, {role: token.content for role, token in named.items()})


def _is_byte_level(backend: Any) -> bool:
    steps = (step for step in (backend.pre_tokenizer, backend.decoder) if step is not None)
    states = (json.loads(step.__getstate__()) for step in steps)
    return any(
        each["type"] == "ByteLevel"
        for state in states
        for each in state.get("pretokenizers", state.get("decoders", [state]))
    )


def _bare(original: Any) -> Any:
    """A tokenizer with the same vocabulary, merges and post-processor, and no other setting."""
    backend = tokenizers.Tokenizer(model := original.model)
    model.dropout = model.unk_token = model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.fuse_unk = model.byte_fallback = model.ignore_merges = False
    backend.post_processor = original.post_processor
    return backend


def _token(settings: Config, key: str) -> Any:
    """An `AddedToken`, from a special token's text or from an object with its `content` and flags."""
    if isinstance(text := settings.values.get(key), str):
        return AddedToken(text, special=True)
    entry = settings.section(key)
    return AddedToken(entry.text("content"), **{flag: entry.flag(flag, False) for flag in _FLAGS if flag in entry})


def _named_tokens(settings: Config) -> dict[str, Any]:
    """The special tokens that have names, in the order in which new ones get their ids."""
    keys = (key for key in (*_ROLES, *settings.values) if key.endswith("_token"))
    named = {key: _token(settings, key) for key in keys if isinstance(settings.values.get(key), str | dict)}
    for key in ("model_specific_special_tokens", EXTRA_TOKENS):
        if isinstance(settings.values.get(key), dict):
            section = settings.section(key)
            named |= {name: _token(section, name) for name in section.values}
    return named


def _listed_tokens(settings: Config, key: str) -> list[Any]:
    """A list of special tokens that have no names."""
    if not isinstance(listed := settings.values.get(key), list):
        return []
    entries = Config(settings.source, {f"{key}[{index}]": entry for index, entry in enumerate(listed)})
    return [_token(entries, name) for name in entries.values]


def _numbered_tokens(
    checkpoint: Checkpoint, settings: Config, in_file: Mapping[int, Any], special: set[str]
) -> dict[int, Any]:
    """The added tokens by their ids: those of the config, or else those of added_tokens.json and tokenizer.json."""
    if "added_tokens_decoder" in settings:
        entries = settings.section("added_tokens_decoder")
        if not all(number.isdecimal() and len(number) < 10 for number in entries.values):
            raise settings.invalid("added_tokens_decoder", "an object whose keys are token ids")
        return {int(number): _token(entries, number) for number in entries.values}
    ids = checkpoint.settings(ADDED_TOKENS, optional=True)
    listed = {
        ids.index(text, 2**31): AddedToken(text, special=text in special, normalized=text not in special)
        for text in ids.values
    }
    return {**listed, **in_file}
