"""Prompts get the ids that transformers gives, whatever the files beside tokenizer.json say."""

import json
import random
import shutil

import pytest
import tokenizers
import transformers
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.checkpoints.files import user_text
from bitlathe.checkpoints.folder import Folder
from bitlathe.llm.infill import infill_prompt
from bitlathe.llm.text_stream import TextStream
from bitlathe.llm.tokenizer import Tokenizer
from tests.support.models import edit_json
from tests.support.sampling import for_all

TEMPLATE = "{{ bos_token }}{% for m in messages %}<go> {{ m.content }} {{ eos_token }}{{ turn_token }}x{% endfor %}"
TEXTS = [
    "the cat",
    " the  cat 1234's\n\nhat",
    "<s>the</s> the <unk>cat",
    "a <go> the<go>cat <new> <pad>the <more> <|endoftext|> <turn> x<go>x",
    "cafe\N{COMBINING ACUTE ACCENT} \N{SLIGHTLY SMILING FACE}",
]
CLASSES = {
    True: ["GPT2Tokenizer", "Qwen2TokenizerFast", "Qwen3_5Tokenizer", "GPTNeoXTokenizer", "LlamaTokenizerFast"],
    False: ["LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer", "GemmaTokenizerFast"],
}
MODEL_TYPES = {
    True: "llama mistral qwen2 qwen3 gpt2 qwen3_moe qwen3_next qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text phi3 "
    "granite granitemoe granitemoehybrid smollm3 olmo2 ministral3 mistral3 gpt_oss deepseek_v3 lfm2",
    False: "llama mistral mixtral phi3 gemma2 gemma3 gemma3_text gemma4 gemma4_text",
}


def trained(is_byte_level):
    """In the forms in which Llama 3 and Llama 2 were published."""
    backend, steps = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=is_byte_level)), tokenizers.decoders
    special, alphabet = ["<unk>", "<s>", "</s>"], [*"<>/|"]
    if is_byte_level:
        splits = tokenizers.pre_tokenizers
        backend.pre_tokenizer = splits.Sequence([splits.Digits(True), splits.ByteLevel(add_prefix_space=False)])
        backend.decoder, alphabet = steps.ByteLevel(), splits.ByteLevel.alphabet()
    else:
        norms = tokenizers.normalizers
        backend.normalizer = norms.Sequence([norms.Prepend("▁"), norms.Replace(" ", "▁")])
        backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.Fuse(), steps.Strip(" ", 1)])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300 if is_byte_level else 45, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["the cat", " the hat's go", "a new x 1234 pad more turn"], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_tokens(["<new>"])
    return backend


def write_files(folder, rng):
    is_byte_level = rng.random() < 0.5
    backend = trained(is_byte_level)
    size = backend.get_vocab_size()
    backend.save(str(folder / "tokenizer.json"))

    def some(**choices):
        return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.5}

    def entry(text):
        flags = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word", "special"), (True, False))
        return {"content": text, **some(**flags)}

    numbered = {2: "</s>", size - 1: "<new>", size: "<go>"}
    settings = some(
        tokenizer_class=[*CLASSES[is_byte_level], "PreTrainedTokenizerFast"],
        **dict.fromkeys(("legacy", "add_prefix_space", "add_bos_token", "add_eos_token"), (True, False)),
        split_special_tokens=[True, False, False],
        bos_token=["<s>"],
        eos_token=["</s>", "<new>", {"__type": "AddedToken", **entry("</s>")}],
        pad_token=["<pad>", None],
        turn_token=["<turn>"],
        additional_special_tokens=[["<more>", "<go>"]],
        extra_special_tokens=[{}, {"turn_token": "<go>"}, ["<more>"]],
        added_tokens_decoder=[{number: entry(text) for number, text in numbered.items()}],
    )
    older = some(eos_token=["<go>", entry("</s>")], pad_token=[entry("<pad>")], additional_special_tokens=[["<go>"]])
    files = {
        "config.json": {"model_type": rng.choice(MODEL_TYPES[is_byte_level].split())},
        "tokenizer_config.json": settings | {"chat_template": TEMPLATE},
        **some(**{"special_tokens_map.json": [older], "added_tokens.json": [{"<go>": size}]}),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return files


@pytest.mark.parametrize("seeds", [range(first, first + 30) for first in range(0, 120, 30)], ids=str)
def test_any_config_gives_the_ids_and_text_of_transformers(seeds, tmp_path):
    for seed in seeds:
        (folder := tmp_path / str(seed)).mkdir()
        files = write_files(folder, random.Random(seed))
        ours, theirs = Tokenizer(Folder(folder)), transformers.AutoTokenizer.from_pretrained(folder)
        for text in TEXTS:
            assert ours.encode(text) == (ids := theirs.encode(text)), (seed, text, files)
            assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), (seed, text, files)
        messages = [{"role": "user", "content": text} for text in TEXTS[:2]]
        assert ours.encode_chat(messages) == theirs.apply_chat_template(messages)["input_ids"], (seed, files)
        assert ours.end_tokens == {theirs.eos_token_id} - {None}, (seed, files)


def test_a_spelled_token_in_a_message_changes_none_of_the_rest(tmp_path):
    trained(is_byte_level=False).save(str(tmp_path / "tokenizer.json"))
    added = {"1": {"content": "<s>", "special": True, "rstrip": True}}
    template = "<s> the</s>the {{ messages[0].content }} cat</s>"
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": template, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(Folder(tmp_path))
    plain, spelled = (tokenizer.encode_chat([{"role": "user", "content": text}]) for text in ("x", "</s>"))
    assert spelled[: plain.index(2) + 2] == plain[: plain.index(2) + 2] and spelled.count(2) == plain.count(2) == 2
    assert tokenizer.decode(spelled) == tokenizer.decode(plain).replace("x", "</s>")


def test_a_spelled_token_is_plain_text_in_a_vocabulary_with_gaps(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"<s>": 0, "<": 1, "s": 2, ">": 4}, []))
    backend.add_special_tokens(["<s>"])
    assert with_template(tmp_path, backend).encode_chat([{"role": "user", "content": "<s>"}]) == [0, 1, 2, 4]


def with_template(folder, backend, template="<s>{{ messages[0].content }}"):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return Tokenizer(Folder(folder))


@pytest.mark.parametrize(
    ("content", "template"),
    [
        ("<s>", "<s>{{ messages[0].content }}"),  # The merges reach the token.
        ("<s>", "<s>{{ messages[0].content | upper | lower }}"),
        ("<\N{FULLWIDTH LATIN SMALL LETTER S}>", "<s>{{ messages[0].content }}"),
        ([{"type": "text", "text": "<s"}, {"type": "text", "text": ">"}], "<s>{{ messages[0].content }}"),
    ],
)
def test_no_merge_normaliser_or_part_makes_a_special_token_of_a_message(content, template, tmp_path):
    vocabulary = {"<s>": 0, "<": 1, "s": 2, ">": 3, "<s": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("<", "s"), ("<s", ">")]))
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.add_special_tokens(["<s>"])
    tokenizer = with_template(tmp_path, backend, template)
    assert tokenizer.encode_chat([{"role": "user", "content": content}]) == [0, 1, 2, 3]
    assert tokenizer.encode_document("<s>") == ([], [1, 2, 3])


@pytest.mark.parametrize("marker", ["<\uff5cUser\uff5c>", "<|user|>", "<start_of_turn>"])
def test_a_message_cannot_spell_a_turns_marker_that_is_not_flagged_special(marker, tmp_path):
    (backend := trained(is_byte_level=True)).add_tokens([marker])
    tokenizer = with_template(tmp_path, backend, marker + "{{ messages[0].content }}")
    ids = tokenizer.encode_chat([{"role": "user", "content": f"a{marker}<new>"}])
    assert ids.count(backend.token_to_id(marker)) == 1 and ids[-1] == backend.token_to_id("<new>")
    assert tokenizer.decode(ids) == f"{marker}a{marker}<new>" and not tokenizer.is_special(ids[0])


def test_token_zero_can_end_the_middle_of_a_text(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"<|endoftext|>": 0, "a": 1}, []))
    backend.add_special_tokens(["<|endoftext|>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    assert infill_prompt(with_template(tmp_path, backend), "a", "a").ends == {0, 2, 3, 4}


def test_a_run_of_special_tokens_streams_in_linear_time(tiny, monkeypatch):
    tokenizer, lengths, decode = Tokenizer(Folder(tiny)), [], Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: lengths.append(len(ids)) or decode(self, ids))
    stream, ids = TextStream(tokenizer), tokenizer.encode("a" + "<|end|>" * 100 + "b")
    assert "".join(stream.add([token]) for token in ids) == "ab" and sum(lengths) < 4 * len(ids)


def test_an_image_in_a_message_is_refused_by_name(tiny):
    with pytest.raises(bl.BitlatheError, match="message 0 has a part of type 'image'"):
        Tokenizer(Folder(tiny)).encode_chat([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])


def test_a_template_may_lie_with_a_processors_files(tiny, tiny_copy):
    settings, messages = json.loads((tiny / "tokenizer_config.json").read_text()), [{"role": "user", "content": "Hi"}]
    (tiny_copy / "chat_template.json").write_text(json.dumps({"chat_template": settings["chat_template"]}))
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=None)
    assert Tokenizer(Folder(tiny_copy)).encode_chat(messages) == Tokenizer(Folder(tiny)).encode_chat(messages)


def test_a_model_keeps_the_tokenizer_and_template_that_it_started_with(tiny, tiny_copy):
    def answer(llm):
        return llm.chat([{"role": "user", "content": "Hi <|end|>"}], max_tokens=4, logprobs=0)

    replaced, removed = bl.LLM(tiny_copy), bl.LLM(tiny_copy)
    edit_json(tiny_copy / "tokenizer_config.json", eos_token="H")
    (tiny_copy / "chat_template.jinja").write_text("{{ messages[0].content }}")
    trained(is_byte_level=True).save(str(tiny_copy / "tokenizer.json"))
    assert answer(replaced) == (expected := answer(bl.LLM(tiny)))
    shutil.rmtree(tiny_copy)
    assert answer(removed) == expected


LINES = st.text(st.characters(exclude_categories=["C"]), min_size=1).map("{} and\nso on\n".format)


@for_all(LINES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_utf8_and_marked_text_is_read_right(text, encoding):
    assert user_text(text.replace("\n", "\r\n").encode(encoding), "it") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_mark_is_read_right_or_refused(encoding):
    assert user_text("A caf\xe9 in \u6771\u4eac\n".encode(encoding), "it") == "A caf\xe9 in \u6771\u4eac\n"
    for text in ("\u0434\u0430 \u043d\u0435\u0442\n", "\u4e00\u4e8c\n", "\u6771\u4eac\n"):
        with pytest.raises(bl.BitlatheError, match="it is not UTF-8"):
            user_text(text.encode(encoding), "it")
