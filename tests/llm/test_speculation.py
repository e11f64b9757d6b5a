"""Drafts change how many steps a text takes, and never a token or a bit of its log-probabilities."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

import bitlathe as bl
from bitlathe.errors import BitlatheError, ModelError
from bitlathe.llm.speculation import cost, drafter, predictors
from bitlathe.llm.speculation.lookup import LONGEST_MATCH, Lookup, as_text
from tests.support.commands import command
from tests.support.families import disturbed, save_model, tiny_model
from tests.support.gguf_models import Conversion
from tests.support.models import SMOLLM, save_llama

PROMPT = np.random.default_rng(0).integers(256, size=55).tolist()
QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}


def with_head(folder, name):
    """Save a model with a multi-token head, which is returned as transformers has it."""
    model, deeper = tiny_model(name), {"layer_types": ["linear_attention", *["full_attention"] * 2]}
    config = tiny_model(name, num_hidden_layers=3, **(deeper if "qwen" in name else {})).config
    head = MtpLayer(config, type(model.model.layers[-1]), type(model.model.norm), 2)
    donor = tiny_model(name, num_hidden_layers=3, **(deeper if "qwen" in name else {}))
    head.mtp_block = donor.model.layers[2]
    disturbed(head)
    block = {
        key: x
        for key, x in load_file(save_model(folder / "donor", donor) / "model.safetensors").items()
        if ".2." in key[:16]
    }
    own = {key.removesuffix(".weight"): x for key, x in head.state_dict().items() if "mtp_block" not in key}
    if "qwen" in name:
        tensors = {key.replace("model.layers.2", "mtp.layers.0"): x for key, x in block.items()}
        tensors |= {f"mtp.{QWEN_NAMES[key]}.weight": x for key, x in own.items()}
    else:
        tensors = block | {f"model.layers.2.{k.replace('post_', 'shared_head.')}.weight": x for k, x in own.items()}
    path = save_model(folder / "model", model) / "model.safetensors"
    save_file({key: x.clone() for key, x in (load_file(path) | tensors).items()}, path)
    return path.parent, model, head


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    @cache
    def saved(name):
        folder = tmp_path_factory.mktemp("model")
        return with_head(folder, name)[0] if name.startswith("qwen3_5") else save_model(folder, tiny_model(name))

    @cache
    def llm(name, draft):
        """As its own draft model it runs in 6 bits, so that some guesses are right and some wrong."""
        llm = bl.LLM(saved(name), draft=saved(name) if draft == "model" else draft, threads=1)
        if model := getattr(drafter_of(llm), "model", None):
            model.cost.of_rows, model.cost.of_attention = lambda rows: 0, lambda length: (0, 0)
        return llm

    return llm


def drafter_of(llm):
    return llm._engine.load().drafter


def steps_of(llm, monkeypatch):
    """A list that gets the chunks of each of the model's steps."""
    steps, runner = [], llm._engine.load().runner
    step = runner.step
    monkeypatch.setattr(runner, "step", lambda chunks: steps.append(chunks) or step(chunks))
    return steps


@given(st.lists(st.integers(0, 2), min_size=1, max_size=90), st.lists(st.integers(0, 2), max_size=5))
def test_lookup_finds_the_latest_longest_match(tokens, more):
    lookup, whole = Lookup.of(as_text(tokens)).extended(more), tokens + more
    ends = range(1, len(whole))
    matches = [
        (n, end) for end in ends for n in range(1, min(end, LONGEST_MATCH) + 1) if whole[end - n : end] == whole[-n:]
    ]
    length, end = max(matches, default=(0, None))
    assert lookup.length == length and (length in (0, LONGEST_MATCH) or lookup.token == whole[end])
    assert (lookup.token is None) == (length == 0)


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        *[("qwen3_5_text", draft) for draft in ("lookup", "model", None)],
        ("gemma3_text", "model"),
        *(
            pytest.param(name, "model", marks=pytest.mark.sweep)
            for name in ("phi3 long", "granitemoehybrid", "gemma4_text")
        ),
    ],
)
@settings(max_examples=12)
@given(
    prompts=st.lists(
        st.builds(lambda n, m: PROMPT[:n] + PROMPT[:m], st.integers(1, 55), st.integers(0, 55)), min_size=1, max_size=3
    ),
    temperature=st.sampled_from([0, 0.05, 0.3, 1]),
    top_p=st.sampled_from([1, 0.7]),
    seed=st.integers(0, 9),
    max_tokens=st.integers(1, 90),
    stop=st.sampled_from([None, "a", "b"]),
)
def test_every_drafter_gives_the_tokens_of_plain_decoding(loaded, name, draft, prompts, **options):
    expected = loaded(name, "none").generate(prompts, logprobs=2, **options)
    assert loaded(name, draft).generate(prompts, logprobs=2, **options) == expected


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma3_text"])
def test_a_good_draft_model_saves_most_steps(loaded, name, monkeypatch):
    steps = steps_of(llm := loaded(name, "model"), monkeypatch)
    tokens = llm.generate(PROMPT[::-1], max_tokens=100, temperature=0.1, seed=0, ignore_eos=True).tokens
    drafted = sum(len(chunk.draft) for chunks in steps for chunk in chunks)
    assert len(steps) < 60 and drafted > len(tokens) - len(steps), "some guesses are kept, and some are not"


def test_drafts_are_cut_to_fit_a_small_cache_and_preempt_nothing_for_good(loaded):
    llm, options = loaded("qwen3_5_text", "none"), {"max_tokens": 70, "ignore_eos": True, "logprobs": 1}
    folder, prompts = llm._engine.checkpoint.tensors.source, [PROMPT, PROMPT[::-1], PROMPT[9:], PROMPT[:9]]
    for draft in (folder, None):
        tight = bl.LLM(folder, draft=draft, cache_bytes=170_000)
        drafter_of(tight).model.cost.of_rows = lambda rows: 0
        assert tight.generate(prompts, **options) == llm.generate(prompts, **options)


def test_lookup_copies_an_earlier_answer_but_not_in_a_server(tiny, monkeypatch):
    options = {"max_tokens": 100, "ignore_eos": True, "temperature": 1, "seed": 0}
    steps, counts = steps_of(llm := bl.LLM(tiny), monkeypatch), []
    for _ in range(2):
        llm.generate(PROMPT, **options)
        counts.append(len(steps) - sum(counts))
    assert counts[0] > 90 and counts[1] < 20

    served = []
    monkeypatch.setattr("bitlathe.llm.server.listen.Server", lambda service, *_: served.append(service) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        command("serve", tiny, "--port", 0)
    llm._engine = served[0].engine
    steps = steps_of(llm, monkeypatch)
    assert llm.generate(PROMPT, **options) == llm.generate(PROMPT, **options) and len(steps) > 180


def test_the_cost_of_rows_sets_the_length_of_a_draft(tiny, monkeypatch):
    lengths = []
    for free_rows in (1, 4, 16):
        llm = bl.LLM(tiny)
        llm.generate(PROMPT, max_tokens=80, ignore_eos=True)
        drafter_of(llm).cost.of_rows = lambda rows, free=free_rows: 1e9 * (1 if rows <= free else rows)
        steps = steps_of(llm, monkeypatch)
        llm.generate(PROMPT, max_tokens=80, ignore_eos=True)
        lengths.append(max(len(chunk.draft) for chunks in steps for chunk in chunks))
    assert lengths == [0, 3, 15]


def test_a_draft_model_that_always_misses_is_seldom_asked(tiny, tmp_path, monkeypatch):
    llm = bl.LLM(tiny, draft=save_model(tmp_path, tiny_model("olmo2", vocab_size=258)))
    model, asked = drafter_of(llm).model, []
    model.cost.of_rows, predict = lambda rows: drafter_of(llm).cost.of_rows(1) / 3, model.predict
    monkeypatch.setattr(model, "predict", lambda drafts: asked.append(drafts) or predict(drafts))
    llm.generate(PROMPT[:5], max_tokens=150, ignore_eos=True, temperature=2, seed=0)
    assert 3 < len(asked) < 40


def test_a_row_more_costs_a_real_model_little_and_many_cost_it_their_arithmetic():
    net = bl.llm.engine.Engine(SMOLLM, precision := bl.llm.precision.Precision.parse("int4_g32"), "znver3").network(
        precision
    )[0]
    of_rows = cost.StepCost(net).of_rows
    assert of_rows(2) < 1.1 * of_rows(1) and 1.9 * of_rows(64) < of_rows(128) < 2 * of_rows(64)
    assert cost.StepCost(net).of_attention(1000)[0] == 1000 * 23_040


@pytest.mark.parametrize("name", ["qwen3_5_text", "deepseek_v3"])
def test_the_multi_token_head_predicts_as_in_transformers(name, tmp_path, monkeypatch):
    folder, model, head = with_head(tmp_path, name)
    llm, seen, predict = bl.LLM(folder), [], predictors.DraftModel.predict
    drafter_of(llm).model.cost.of_rows = lambda rows: 0
    monkeypatch.setattr(drafter._Draft, "follow", lambda self, ahead, least: ahead)
    monkeypatch.setattr(drafter, "Lookup", type("NoMatch", (), {"of": lambda text: Lookup("", 0, 0)}))

    def recorded(self, drafts):
        (sequence, draft), predictions = *drafts.items(), predict(self, drafts)
        seen.append((list(sequence.tokens), list(draft), predictions[sequence]))
        return predictions

    monkeypatch.setattr(predictors.DraftModel, "predict", recorded)
    llm.generate(PROMPT, max_tokens=6, ignore_eos=True)
    assert any(draft for _, draft, _ in seen)
    for tokens, draft, prediction in seen:
        hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for length in range(len(draft) + 1):
            x = model.model.embed_tokens(torch.tensor([tokens[1:] + draft[:length]]))
            positions, mask = torch.arange(x.shape[1])[None], torch.full((1, 1, *[x.shape[1]] * 2), -1e9).triu(1)
            turns = model.model.rotary_emb(x, positions.expand(3, 1, -1) if "qwen" in name else positions)
            hidden = torch.cat([hidden, head(x, hidden, turns, mask, positions, None)[:, -1:]], dim=1)
        expected = model.lm_head(hidden[0, -1]).softmax(0)
        assert prediction == (expected.argmax(), pytest.approx(expected.max().item(), rel=1e-3))
    own, main = drafter_of(llm).model.runner, llm._engine.load().runner
    assert own.weight_bytes < main.weight_bytes - 2 * 258 * 64 * 4, "the embedding and the output head are shared"


def test_a_head_that_does_not_fit_is_left_out_with_a_warning(tmp_path):
    path = with_head(tmp_path, "qwen3_5_text")[0] / "model.safetensors"
    save_file({key: x.clone() for key, x in load_file(path).items()} | {"mtp.fc.weight": torch.ones(4, 4)}, path)
    with pytest.warns(UserWarning, match="head is not used, because mtp.fc.weight has shape"):
        assert drafter_of(bl.LLM(path.parent)).model is None


def test_a_gguf_file_keeps_its_head(tmp_path):
    conversion = Conversion(tiny_model("qwen3_5_text"))
    tensors, plain = conversion.tensors, conversion.write(tmp_path / "plain.gguf")
    tensors |= {name.replace("blk.1.", "blk.2."): x for name, x in tensors.items() if name.startswith("blk.1.")}
    tensors |= {f"blk.2.nextn.{name}norm.weight": np.ones(64, "f4") for name in ("e", "h", "shared_head_")}
    tensors |= dict.fromkeys(
        ("blk.2.nextn.eh_proj.weight", "blk.2.nextn.embed_tokens.weight"), np.eye(64, 128, dtype="f4")
    )
    conversion.keys |= {"block_count": 3, "nextn_predict_layers": 1}
    llm = bl.LLM(conversion.write(tmp_path / "m.gguf"))
    assert isinstance(drafter_of(llm).model, predictors.MultiTokenHead)
    assert llm.generate(PROMPT, max_tokens=9) == bl.LLM(plain).generate(PROMPT, max_tokens=9)


def test_another_vocabulary_or_a_misspelt_draft_is_refused(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    settings = json.loads((other / "tokenizer.json").read_text())
    vocabulary = settings["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=r"another vocabulary: its token \d+ is 'b', but the model's is 'a'"):
        bl.LLM(tiny, draft=other)
    wider = save_llama(tmp_path / "wider", vocab_size=400)
    assert bl.LLM(tiny, draft=wider).generate("Hello", max_tokens=9) == bl.LLM(tiny).generate("Hello", max_tokens=9)
    (wider / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="has 400 tokens, but the model has"):
        bl.LLM(tiny, draft=wider)
    for draft in ("lookups", "", 3):
        with pytest.raises(BitlatheError, match="Use 'lookup', 'none', or a smaller model"):
            bl.LLM(tiny, draft=draft)


def test_bench_times_drafts_only_if_asked(tiny):
    sizes = "--prompt-tokens", 8, "--decode-tokens", 8, "--repeat", 1
    assert "draft" not in command("bench", tiny, *sizes).stdout
    assert "answer with drafts" in command("bench", tiny, *sizes, "--draft", "lookup", "--text", "Hi").stdout
