"""Where an answer ends, and what of it is in the text. The model's tokens are scripted."""

import json
import os
import pty
import re
import subprocess
import sys
from functools import partial

import pytest
import tokenizers
from hypothesis import strategies as st
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.checkpoints.folder import Folder
from bitlathe.cli.commands import app
from bitlathe.llm.continuation import Continuation
from bitlathe.llm.replies import Reply, joined
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.stops import StopStrings
from bitlathe.llm.tokenizer import Tokenizer
from tests.support.models import edit_json, save_tokenizer
from tests.support.sampling import for_all
from tests.support.scripts import say


@pytest.fixture
def script(tiny, monkeypatch):
    return partial(say, monkeypatch, tiny)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_any_of_three_files_can_name_the_ending_token(file, script, tiny_copy):
    script("ab!cd")
    token = Tokenizer(Folder(tiny_copy)).encode("!")[0]
    edit_json(tiny_copy / file, **{"eos_token": "!"} if "tokenizer" in file else {"eos_token_id": token})
    out = bl.LLM(tiny_copy).generate("Hi")
    assert (out.text, out.tokens[2:], out.finish_reason) == ("ab", [token], "stop")


def test_a_token_that_only_the_template_puts_after_an_answer_does_not_end_it(script, tiny_copy):
    """As in transformers, so a stop string can lie beyond it."""
    script("ab<|start|>c")
    (tiny_copy / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|start|>{% endfor %}")
    out = bl.LLM(tiny_copy).chat([{"role": "user", "content": "Hi"}], stop="c")
    assert (out.text, len(out.tokens), out.finish_reason) == ("ab", 4, "stop")


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        (f"{THOUGHT}Yes", "<think>Hm.</think>Yes"),
        ("<|channel|>final<|message|>Yes", "Yes"),
        ("<|channel|>fine<|channel|>final<|message|>Yes<|channel|>ana", "fineYesana"),
        ("<|channel>thoughtHm.<channel|>Yes", "<think>Hm.</think>Yes"),
        ("[THINK]Hm.[/THINK]Yes", "<think>Hm.</think>Yes"),
    ],
)
def test_reasoning_that_special_tokens_mark_stays_apart_from_the_answer(said, shown, tmp_path):
    """The template ends an answer with <|end|>, as some of gpt-oss's do, and the model with <|return|>."""
    backend = tokenizers.Tokenizer.from_file(str(save_tokenizer(tmp_path) / "tokenizer.json"))
    backend.add_special_tokens(["<|return|>", *re.findall(r"<.+?>|\[.+?]", said)])
    backend.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|return|>", chat_template=template)
    tokenizer = Tokenizer(Folder(tmp_path))
    sequence = Continuation([0], Sampling(200), 400, tokenizer.end_tokens, False)
    sequence.tokens += tokenizer.encode(f"{said}<|return|>")
    form = tokenizer.encode_chat([{"role": "user", "content": "Hi"}]).form
    out = joined([*Reply(sequence, tokenizer, 0, False, form).new_pieces()])
    assert (out.text, out.reasoning, out.answer) == (shown, "Hm." * ("Hm." in shown), shown.rpartition(">")[2])
    history = tokenizer.encode_chat([{"role": "assistant", "content": shown}, {"role": "user", "content": ""}])
    assert tokenizer.decode(history) == shown.removeprefix("<think>Hm.</think>")


def test_an_ending_token_that_is_not_flagged_special_is_not_in_the_text(script, tiny_copy):
    script("ab<|end|>")
    added = json.loads((tiny_copy / "tokenizer.json").read_text())["added_tokens"]
    edit_json(tiny_copy / "tokenizer.json", added_tokens=[token | {"special": False} for token in added])
    assert [piece.text for piece in bl.LLM(tiny_copy).generate("Hi", stream=True)] == ["a", "b", ""]


def test_a_stop_string_can_hold_special_tokens(script, tiny):
    script("a.<|start|>b.<|end|>")
    llm = bl.LLM(tiny)
    for stop, text, count in [
        ("<|start|>", "a.", 3),
        (".<|start|>b", "a", 4),
        (".b", "a", 4),
        (".<|end|>", "a.b", 6),
        ("<|start|>c", "a.b.", 6),
    ]:
        out = llm.generate("Hi", stop=stop)
        assert (out.text, len(out.tokens), out.finish_reason) == (text, count, "stop"), stop


@for_all(st.lists(st.text("abXY", min_size=1, max_size=4), min_size=1, max_size=3), st.text("abXY", max_size=12))
def test_streaming_finds_the_stop_that_a_search_of_the_whole_text_finds(strings, text):
    """Capitals stand for hidden tokens."""

    def visible(part):
        return "".join(filter(str.islower, part))

    stops, shown = StopStrings(strings), ""
    for end, letter in enumerate(text, 1):
        shown += stops.add(visible(letter), letter * letter.isupper(), is_last=end == len(text))
        spelled, seen = text[:end], visible(text[:end])
        cuts = [visible(spelled.partition(string)[0]) for string in strings if string in spelled]
        cuts += [seen.partition(string)[0] for string in strings if string in seen]
        assert bool(stops.found) == bool(cuts)
        if cuts:
            assert shown == min(cuts, key=len)
            return
    assert shown == visible(text)


def run(model, *arguments, **options):
    return CliRunner().invoke(app, ["run", str(model), "--raw", *arguments], catch_exceptions=False, **options)


@pytest.mark.parametrize(
    ("said", "options", "length", "note"),
    [
        ("a" * 300 + "<|end|>", [], 300, None),
        ("a", [], 399, "the context is full"),
        ("a", ["--max-tokens=500"], 399, "the context is full"),
        ("a", ["--max-tokens=5"], 5, "it reached --max-tokens"),
    ],
    ids=["ends", "context", "context before the limit", "limit"],
)
def test_run_goes_on_to_the_end_or_says_why_not(said, options, length, note, script, tiny):
    script(said)
    result = run(tiny, "Hi", *options)
    assert result.stdout == "a" * length + "\n"
    assert f"cut short, because {note}" in result.stderr if note else "note" not in result.stderr


@pytest.mark.parametrize(
    ("piped", "prompt"),
    [(b"A\r\nB\r\n", "A\nB\n\nSum up."), ("\xe9\n".encode("utf-16"), "\xe9\n\nSum up."), (b"\n", "Sum up.")],
)
def test_piped_text_joins_the_prompt(piped, prompt, script, tiny):
    prompts = script("<|end|>")
    run(tiny, "Sum up.", input=piped)
    assert prompts == [prompt]


@pytest.mark.parametrize(
    ("piped", "message"), [(b"\x80", "is not UTF-8"), (b"y\n" * 10**5, "has over")], ids=["binary", "endless"]
)
def test_piped_bytes_that_cannot_be_a_prompt_are_refused(piped, message, tiny):
    with pytest.raises(bl.BitlatheError, match=f"standard input {message}"):
        run(tiny, "Hi", input=piped)


def test_run_with_a_prompt_does_not_wait_for_a_terminal(tiny):
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "bitlathe", "run", tiny, "Hi", "--max-tokens=2"]
    try:
        assert subprocess.run(command, stdin=terminal, capture_output=True, timeout=120).returncode == 0
    finally:
        os.close(keyboard)
        os.close(terminal)
