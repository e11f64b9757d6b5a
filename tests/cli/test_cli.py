import io
import os
import re
import signal
import subprocess
import time
from contextlib import redirect_stderr

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.cli.status import Status
from tests.support.commands import COMMAND, bitlathe, python
from tests.support.models import SMOLLM, edit_json, edit_tensor
from tests.support.sampling import sweep_over


def test_run_answers_with_no_pytorch_and_no_compiler(smollm, tmp_path):
    for name in ("torch", "transformers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    question = "What is the capital of France?"
    greedy = "--temperature", "0", "--repetition-penalty", "1", "--max-tokens", "16"  # A sample may not name the city.
    result = bitlathe("run", SMOLLM, question, "--weights", "int4_g32", *greedy, PATH="", PYTHONPATH=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout and "tokens/s" not in result.stdout
    assert re.search(r"prompt: \d+ tokens, [\d.]+ tokens/s; decode: \d+ tokens, [\d.]+ tokens/s\n$", result.stderr)


def test_run_prints_what_the_library_generates(tiny):
    options = {"max_tokens": 9, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    llm, prompt = bl.LLM(tiny), "[bold]Hi[/bold]"
    for extra, generation in (
        ([], llm.chat([{"role": "user", "content": prompt}], **options)),
        (["--raw"], llm.generate(prompt, **options)),
    ):
        output = subprocess.run([COMMAND, "run", tiny, prompt, *flags, *extra], capture_output=True, check=True).stdout
        assert output.decode() == generation.text + "\n"


def test_bench_and_info_report(tiny):
    result = bitlathe("bench", tiny, "--prompt-tokens", 30, "--decode-tokens", 5, "--repeat", 1, "--threads", 1)
    assert re.search(r"prompt of 30: [\d.]+ tokens/s.*\ndecode of 5: [\d.]+ tokens/s", result.stdout), result.stderr
    assert re.search(r"instructions: +fma.*threads: +3\n", bitlathe("info", BITLATHE_THREADS="3").stdout, re.DOTALL)


@sweep_over(
    ("prepare", "message"),
    [
        (lambda m: [m, "Hi", "--weights", "int9"], "'int9': integers of 9 bits"),
        (lambda m: [m / "nowhere", "Hi"], "there is no folder"),
        (lambda m: ["nobody/nothing", "Hi"], "'nobody/nothing' is not a folder, and cannot be downloaded"),
        (lambda m: ["A prompt in the place of the model. " * 20, m], "there is no folder"),
        (lambda m: [m / "config.json", "Hi"], "is a file"),
        (lambda m: [m, "word " * 100], "context holds 400"),
        (lambda m: os.truncate(m / "model.safetensors", 9000) or [m, "Hi"], "cut off"),
        (lambda m: os.truncate(m / "tokenizer.json", 900) or [m, "Hi"], "tokenizer.json is cut off"),
        (lambda m: edit_json(m / "config.json", vocab_size=300) or [m, "Hi"], r"implies \(300, 72\)"),
        (lambda m: edit_tensor(m, "lm_head.weight", lambda w: w * np.nan) or [m, "Hi"], "lm_head.weight holds NaN"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(prepare, message, tiny_copy):
    result = bitlathe("run", *prepare(tiny_copy), HF_HUB_OFFLINE="1")
    lines = [line for line in result.stderr.splitlines() if not re.search(r"\.\.\.( \d+%)?$", line)]
    assert (result.returncode, result.stdout, len(lines)) == (1, "", 1), result.stderr
    assert re.match(f"error: .*{message}", lines[0])


@pytest.mark.parametrize("stage", ["Compiling", "answering"])
def test_an_interrupt_ends_a_run_quietly(stage, smollm, tmp_path):
    environment = os.environ | ({"BITLATHE_CACHE": str(tmp_path)} if stage == "Compiling" else {})
    command = [COMMAND, "run", SMOLLM, "1, 2, 3, 4, 5, 6,", "--raw", "--weights", "int4_g32", "--max-tokens", "8000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell's background jobs inherit an ignored SIGINT.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, env=environment, text=True, preexec_fn=restore, **pipes) as process:
        assert any(stage in line for line in process.stderr) if stage == "Compiling" else process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == 130 and "Traceback" not in errors


def test_an_interrupt_inside_a_finaliser_is_not_lost():
    result = python(
        "import signal, time, weakref, bitlathe.cli.commands, bitlathe.cli.main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def app(prog_name):\n"
        "    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)\n"
        "    time.sleep(20)\n"
        "bitlathe.cli.commands.app = app\n"
        "bitlathe.cli.main.main()"
    )
    assert (result.returncode, result.stderr) == (130, "")


def test_only_slow_work_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr("bitlathe.cli.status._QUIET_SECONDS", 60)
    with Status() as status:
        status("Quick", 1, 2)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("bitlathe.cli.status._QUIET_SECONDS", 0.01)
    for is_terminal, expected in (("0", "[red]Slow... 25%"), ("1", "[red]Slow")):
        for name, value in {"TTY_COMPATIBLE": is_terminal, "TTY_INTERACTIVE": is_terminal, "TERM": "xterm"}.items():
            monkeypatch.setenv(name, value)
        shown, deadline = "", time.monotonic() + 30
        with redirect_stderr(io.StringIO()) as stderr, Status() as status:
            status("[red]Slow", 1, 4)
            while expected not in shown:
                assert time.monotonic() < deadline, shown
                time.sleep(0.01)
                shown = stderr.getvalue()


def test_the_public_surface():
    classes = ["BitlatheError", "Float", "Format", "Int", "LLM", "Level", "Table", "Target"]
    classes += ["Codebook", "Function", "Radix", "Tables", "Trellis"]
    functions = ["einsum", "explain", "export", "from_codes", "linear", "quantize", "quantize_model"]
    assert sorted(bl.__all__) == sorted(classes + functions)
    assert all(callable(getattr(bl, name)) for name in bl.__all__)
