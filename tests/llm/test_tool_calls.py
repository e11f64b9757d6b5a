"""Tool calls in each family's format, reasoning, and the templates that have no place for them."""

import json
import re
import shutil
from functools import cache, partial

import jsonschema
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.checkpoints.folder import Folder
from bitlathe.llm.chat.calls import _FORMATS, GENERIC
from bitlathe.llm.chat.reasoning import Thinking
from bitlathe.llm.chat.replies import ReplyForm, ReplyReader
from bitlathe.llm.chat.template import ChatOptions
from bitlathe.llm.chat.tools import ToolCall, Tools
from bitlathe.llm.tokenizer import Tokenizer
from tests.support.models import CHAT_TEMPLATE, edit_json, save_llama
from tests.support.schemas import record
from tests.support.scripts import say

HI = [{"role": "user", "content": "Hi"}]
WORD, DIGIT = {"type": "string", "maxLength": 3}, {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "get": record(["city"], days=DIGIT, city={"type": "string", "enum": ["Rome", "12"]}, unit=WORD),
    "get_all": record([], at=record(x=DIGIT), tags={"type": "array", "items": WORD, "maxItems": 2}),
    "now": record(),
}
NOTE = record(text={"type": "string"}, count={"type": "integer"}, extra={"type": "object"})
DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>".format
BEGIN, END, ALL_BEGIN, ALL_END = (
    DEEPSEEK(f"{word}\u2581{end}") for word in ("call", "calls") for end in ("begin", "end")
)
SIGNS = [*(f"{sign} {ALL_BEGIN}" if sign == "```json" else sign for sign in _FORMATS), "generic"]
ARGUMENTS = '{"text": "a, b", "count": 2, "extra": {"k": [true, null]}}'
# As the families' templates and model cards show them.
WRITTEN = {
    "generic": f'<tool_call>\n{{"name": "note", "arguments": {ARGUMENTS}}}\n</tool_call>',
    "<parameter=": "<tool_call>\n<function=note>\n<parameter=text>\na, b\n</parameter>\n<parameter=count>\n2\n"
    '</parameter>\n<parameter=extra>\n{"k": [true, null]}\n</parameter>\n</function>\n</tool_call>',
    "<|tool_call>": '<|tool_call>call:note{count:2,extra:{k:[true,None]},text:<|"|>a, b<|"|>}<tool_call|>',
    "<|channel|>": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.note "
    f"<|constrain|>json<|message|>{ARGUMENTS}",
    "[ARGS]": f"[TOOL_CALLS]note[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}",
    "[TOOL_CALLS]": f'[TOOL_CALLS][{{"name": "note", "arguments": {ARGUMENTS}, "id": "abcdefghi"}}]',
    "<|tool_call|>": f'<|tool_call|>[{{"arguments": {ARGUMENTS}, "name": "note"}}]',
    "List of tools: ": "<|tool_call_start|>[note(text='a, b', count=2, extra={'k': [True, None]})]<|tool_call_end|>",
    "ipython": f'{{"name": "note", "parameters": {ARGUMENTS}}}',
    f"```json {ALL_BEGIN}": f"{ALL_BEGIN}{BEGIN}function{DEEPSEEK('sep')}note\n```json\n{ARGUMENTS}\n```{END}{ALL_END}",
    ALL_BEGIN: f"{ALL_BEGIN}{BEGIN}note{DEEPSEEK('sep')}{ARGUMENTS}{END}{ALL_END}",
}
MARKER = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[[A-Z_]+]|<\uff5c.+?\uff5c>')


def tools_of(**schemas):
    return [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in schemas.items()]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A model whose template shows a sign, and whose vocabulary has that format's special tokens."""
    base = save_llama(tmp_path_factory.mktemp("base"), vocab_size=270, max_position_embeddings=2000)

    @cache
    def made(sign, template=CHAT_TEMPLATE):
        folder = shutil.copytree(base, tmp_path_factory.mktemp("family") / "model")
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_special_tokens(["<|return|>", *MARKER.findall(WRITTEN.get(sign, ""))])
        backend.save(str(folder / "tokenizer.json"))
        edit_json(folder / "tokenizer_config.json", chat_template=f"{{# {sign} #}}{template}", eos_token="<|return|>")
        for file in ("config.json", "generation_config.json"):
            edit_json(folder / file, eos_token_id=None)
        return folder, bl.LLM(folder, threads=1)

    return made


@pytest.mark.parametrize("sign", SIGNS)
def test_a_call_is_read_as_its_family_writes_it(sign, family, monkeypatch):
    folder, llm = family(sign)
    say(monkeypatch, folder, f"{WRITTEN[sign]}<|return|>")
    out = llm.chat(HI, tools=tools_of(note=NOTE), max_tokens=400)
    assert (out.tool_calls, out.answer, out.finish_reason) == (
        [ToolCall("note", json.loads(ARGUMENTS))],
        "",
        "tool_calls",
    )
    assert out.reasoning == "Hm." * ("Hm." in WRITTEN[sign])
    assert llm.chat(HI, tools=tools_of(note=NOTE), tool_choice="none", max_tokens=400).tool_calls == []


@pytest.mark.parametrize("sign", SIGNS)
def test_a_required_call_fits_its_schema(sign, family):
    chat = partial(family(sign)[1].chat, HI, tools=tools_of(**SCHEMAS), temperature=2, seed=0, max_tokens=900)
    bias = {"logit_bias": {Tokenizer(Folder(family(sign)[0])).token_id("<|end|>"): 4}}  # It ends gpt-oss's reasoning.
    outs = chat(tool_choice="required", n=12, **bias)
    calls = [call for out in outs for call in out.tool_calls]
    assert all((out.finish_reason, out.answer) == ("tool_calls", "") for out in outs)
    assert {call.name for call in calls} == {*SCHEMAS}
    assert (len(calls) > 12) == (sign not in ("<|channel|>", "ipython"))
    for call in calls:
        jsonschema.validate(call.arguments, SCHEMAS[call.name])
    for out in chat(tool_choice={"type": "function", "function": {"name": "get"}}, n=4, **bias):
        assert [call.name for call in out.tool_calls] == ["get"]
    assert all(len(out.tool_calls) == 1 for out in chat(tool_choice="required", parallel_tool_calls=False, n=4, **bias))


@pytest.mark.parametrize("sign", SIGNS)
def test_a_strict_tool_leaves_text_free_and_constrains_a_call(sign, family, monkeypatch):
    (folder, llm), tools = family(sign), tools_of(note=record(count={"const": 7}))
    tools[0]["function"]["strict"] = True
    say(monkeypatch, folder, "<|channel|>final<|message|>" * (sign == "<|channel|>") + "Hello <b> {a}<|return|>")
    assert llm.chat(HI, tools=tools).answer == "Hello <b> {a}"
    say(monkeypatch, folder, f"{WRITTEN[sign]}<|return|>")
    assert llm.chat(HI, tools=tools, parallel_tool_calls=False, max_tokens=400).tool_calls == [
        ToolCall("note", {"count": 7})
    ]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.sampled_from([GENERIC, *_FORMATS.values()]),
    st.lists(st.tuples(st.text("a1 \n'\"{}(),:=\\é", max_size=8), st.integers(), JSON), min_size=1, max_size=3),
    st.integers(1, 9),
)
def test_what_is_written_is_read_back_however_it_is_cut(format, values, size):
    values = values[: 1 if format.separator is None else None]
    calls = [{"name": "note", "arguments": {"text": text, "count": n, "extra": {"k": x}}} for text, n, x in values]
    reader = ReplyReader(ReplyForm(Thinking.POSSIBLE, tools=Tools.of(tools_of(note=NOTE)), calls=format))
    text = f"<think>\nA < b.\n</think>\n\nI will.\n{format.write(calls)}"
    parts = [reader.add(text[at : at + size], at + size >= len(text)) for at in range(0, len(text), size)]
    assert ["".join(part[field] for part in parts) for field in (0, 1)] == ["A < b.", "I will."]
    assert parts[-1].calls == [ToolCall(**call) for call in calls]


@given(
    st.sampled_from([GENERIC, *_FORMATS.values()]), st.lists(st.sampled_from([*"{}[]()\"':=,\\ a1", "other", '<|"|>']))
)
def test_what_is_no_call_of_a_known_tool_stays_text(format, pieces):
    text = f"So: {format.triggers[0]}{''.join(pieces)}"
    assert ReplyReader(ReplyForm(tools=Tools.of(tools_of(note=NOTE)), calls=format)).add(text, True) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "value"),
    [(WORD, "None"), ({"anyOf": [WORD, DIGIT]}, "None"), ({"anyOf": [WORD, {"type": "null"}]}, None), ({}, None)],
)
def test_an_unquoted_none_stays_text_if_the_schema_allows_a_string_and_no_null(schema, value):
    text = "<function=note><parameter=text>\nNone\n</parameter>\n</function>"
    calls, _ = _FORMATS["<parameter="].read(text, Tools.of(tools_of(note=record(text=schema))))
    assert calls == [ToolCall("note", {"text": value})]


HISTORY = [
    *HI,
    {"role": "assistant", "content": None, "tool_calls": [ToolCall("note", {"text": "<|end|>"}).as_json()] * 2},
    *[{"role": "tool", "tool_call_id": "call_1", "content": "<|start|>done"}] * 2,
]
NATIVE = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls or [] %}[{{ c.function.arguments.items() | list }}]{% endfor %}{% endfor %}{{ extra }}"
)
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('no') }}{% endif %}"
    "<|start|>{{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize(("template", "turns"), [(CHAT_TEMPLATE, 5), (NATIVE, 4), (ALTERNATING, 3)], ids=range(3))
def test_every_template_shows_tools_calls_and_results_and_their_text_stays_text(template, turns, family):
    tokenizer, tools = Tokenizer(Folder(family("generic", template)[0])), tools_of(note=NOTE)
    tools[0]["function"]["description"] = "Notes <|start|>."
    ids = tokenizer.encode_chat(HISTORY, ChatOptions.of(Tools.of(tools), {"extra": "<|start|>"}))
    text = tokenizer.decode(ids)
    assert ids.count(tokenizer.token_id("<|start|>")) == turns and tokenizer.token_id("<|end|>") not in ids
    assert [text.count(part) for part in ("Notes <|start|>.", "<|end|>", "<|start|>done")] == [1, 2, 2]
    assert ("<tool_call>" in text) == ("<tool_response>" in text) == (template != NATIVE)


THINKING = CHAT_TEMPLATE + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}{{ note }}"


def test_reasoning_is_apart_from_the_answer_and_free_of_its_constraint(family, monkeypatch):
    folder, llm = family("generic", THINKING)
    prompts = say(monkeypatch, folder, "Is it 7?\n</think>\n\n42<|return|>")
    for options in ({}, {"regex": r"\d+"}, {"reasoning_effort": "high"}):
        out = llm.chat(HI, **options)
        assert out.message == {"role": "assistant", "content": "42", "reasoning_content": "Is it 7?"}
    for options in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert llm.chat(HI, **options).reasoning == "" and prompts[-1].endswith("</think>\n\n")
    with pytest.raises(bl.BitlatheError, match="reasoning_effort is 'huge'"):
        llm.chat(HI, reasoning_effort="huge")


def test_a_final_message_of_the_assistants_is_continued(family, monkeypatch):
    folder, llm = family("generic")
    prompts, messages = say(monkeypatch, folder, " there<|return|>"), [*HI, {"role": "assistant", "content": "Hello "}]
    assert llm.chat(messages).text == " there" and prompts[-1].endswith("<|start|>assistant\nHello ")
    llm.chat(messages, continue_final_message=False)
    assert prompts[-1].endswith("Hello <|return|>\n<|start|>assistant\n")


def test_a_suffix_makes_a_prompt_for_the_middle(family, tmp_path, monkeypatch):
    folder = shutil.copytree(family("generic")[0], tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([f"<|fim_{part}|>" for part in ("prefix", "suffix", "middle", "pad")])
    backend.save(str(folder / "tokenizer.json"))
    prompts = say(monkeypatch, folder, "a + b<|fim_pad|>")
    assert bl.LLM(folder).generate("return ", suffix="\n").text == "a + b"
    assert prompts == ["<|fim_prefix|>return <|fim_suffix|>\n<|fim_middle|>"]
    with pytest.raises(bl.BitlatheError, match="no tokens for filling in the middle"):
        family("generic")[1].generate("a", suffix="b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tool 0 must be a function"),
        ({"tools": tools_of(a=NOTE) * 2}, "the same name"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": tools_of(a=NOTE), "tool_choice": "a"}, "tool_choice is 'a'"),
        ({"tools": tools_of(a=NOTE), "tool_choice": {"type": "function", "function": {"name": "b"}}}, "not among"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_tools_are_refused(options, message, family):
    with pytest.raises(bl.BitlatheError, match=message):
        family("generic")[1].chat(HI, **options)
