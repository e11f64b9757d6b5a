"""The options of `run`, and its chat."""

import json
import os
import pty
import subprocess
import sys
from functools import partial

import pytest
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.cli.commands import app
from tests.support.models import edit_json, save_llama
from tests.support.scripts import say


def run(model, *arguments, **options):
    return CliRunner().invoke(app, ["run", *map(str, (model, *arguments))], catch_exceptions=False, **options)


@pytest.fixture
def script(tiny, monkeypatch):
    return partial(say, monkeypatch, tiny)


def test_a_system_message_and_files_come_before_the_prompt(script, tiny, tmp_path):
    prompts = script("<|end|>")
    (tmp_path / "a.txt").write_bytes("\N{BOM}one\r\ntwo\r\n".encode())
    (tmp_path / "b.txt").write_text("three", "utf-16")
    run(tiny, "Sum up.", "--system", "Be brief.", "--file", tmp_path / "a.txt", "--file", tmp_path / "b.txt")
    assert "system\nBe brief.<|end|>\n<|start|>user\none\ntwo\n\nthree\n\nSum up.<|end|>" in prompts[0]


def test_a_chat_takes_several_lines_and_commands(script, tiny):
    prompts = script("Yes<|end|>")
    result = run(tiny, "--system", "S", input='"""a\n\n/bye\nb"""\nc\n/clear\n"""d"""\n/bye\ne\n')
    assert result.stdout == "Yes\n" * 3 and all(prompt.startswith("<|start|>system\nS") for prompt in prompts)
    assert [prompt.count("user") for prompt in prompts] == [1, 2, 1] and "user\na\n\n/bye\nb<|end|>" in prompts[1]


def test_a_terminal_recalls_and_edits_lines(tiny):
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "bitlathe", "run", tiny, "--max-tokens=1"]
    streams = {"stdin": terminal, "stdout": terminal, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **streams, env=os.environ | {"TERM": "vt100"}, text=True) as process:
        for keys in (b"bye\n", b"\x1b[A\x01/\n"):  # Up, to the line's start, and a slash.
            shown = b""
            while not shown.endswith(b"> "):
                shown += os.read(keyboard, 1)
            os.write(keyboard, keys)
        assert process.communicate(timeout=120)[1].count("tokens/s") == 1 and process.returncode == 0
    os.close(keyboard)
    os.close(terminal)


def test_sampling_is_the_users_or_the_models_or_one_that_does_not_loop(tiny_copy):
    def expected(**options):
        return bl.LLM(tiny_copy).generate("Hi", max_tokens=30, seed=1, **options).text + "\n"

    def printed(*options):
        return run(tiny_copy, "Hi", "--raw", "--max-tokens=30", "--seed=1", *options).stdout_bytes.decode()

    assert printed() == expected(temperature=0.7, top_p=0.9, min_p=0.05, repetition_penalty=1.1)
    assert printed("--temperature=0", "--logit-bias", "70=3") == expected(logit_bias={70: 3})
    edit_json(tiny_copy / "generation_config.json", do_sample=True, temperature=1.5, top_k=9)
    assert printed("--top-k=4") == expected(temperature=1.5, top_k=4)


def test_a_schema_or_tools_make_the_output_json(tmp_path):
    model, schema = save_llama(tmp_path, vocab_size=270, max_position_embeddings=2000), {"enum": [[1, "é"]]}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema), "utf-8-sig")
    assert [json.loads(run(model, "Hi", "--json-schema", each).stdout) for each in (path, json.dumps(schema))] == [
        [1, "é"]
    ] * 2
    tools = json.dumps([{"type": "function", "function": {"name": "now"}}])
    assert json.loads(run(model, "Hi", "--tools", tools, "--tool-choice", "now").stdout) == {
        "name": "now",
        "arguments": {},
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--json-schema", "{"], "--json-schema is not JSON"),
        (["--file", "/no/such/file"], "cannot read /no/such/file"),
        (["--file", "~notes.txt"], "cannot read ~notes.txt"),
        (["--logit-bias", "a=1"], "takes token ids and numbers"),
        (["--raw", "--system", "S"], "need a chat template"),
    ],
)
def test_a_bad_option_is_named(options, message, tiny):
    with pytest.raises(bl.BitlatheError, match=message):
        run(tiny, "Hi", *options)
