"""Whatever is done to a valid input, its parser gives a result or a BitlatheError, soon and in little memory.

`python -m tests.test_parsers SECONDS [PARSER...]` gives each parser so much time, and shows each kind of fault once.
"""

import asyncio
import json
import mmap
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import bitlathe as bl
from bitlathe import lang
from bitlathe.cli import options
from bitlathe.formats.codec import decode
from bitlathe.formats.declaration import from_json, to_json
from bitlathe.formats.names import activation_format, cache_format, parse_format, weight_format
from bitlathe.frontends.expressions.graph import expression_graph
from bitlathe.frontends.expressions.statements import Statements
from bitlathe.frontends.subscripts import parse_equation
from bitlathe.llm.chat.calls import _FORMATS, GENERIC
from bitlathe.llm.chat.reasoning import Thinking
from bitlathe.llm.chat.replies import ReplyForm, ReplyReader
from bitlathe.llm.chat.tools import Tools
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.server.bodies import parse_body
from bitlathe.llm.server.completions import ChatRequest, CompletionRequest
from bitlathe.llm.server.messages import MessagesRequest
from bitlathe.llm.server.responses import ResponsesRequest
from bitlathe.llm.server.service import Service
from bitlathe.llm.weights import wanted_tensors
from bitlathe.sim import ptx
from bitlathe.targets.host import describe_target
from tests.support import small_models as small
from tests.support.models import edit_json
from tests.support.mutations import NUMBERS, mutated_bytes, mutated_json, mutated_text, mutated_value
from tests.support.paths import ROOT
from tests.support.ptx import kernel
from tests.support.sampling import sweep_over

HANG_SECONDS, MOST_BYTES = 10, 1 << 30
HI = [{"role": "user", "content": "abc é <|end|>"}]
PARSERS = {}


def parser(cases):
    """The function takes a scratch folder. It returns what makes an input from a generator, and what reads it."""
    return lambda function: PARSERS.setdefault(function.__name__, (function, cases))[0]


def use_model(path):
    """All that a run does with a checkpoint, short of compiling."""
    engine = Engine(path, Precision())
    assert np.isfinite(engine.geometry.frequencies).all()
    for stored in wanted_tensors(engine.network(Precision())[0]).values():
        assert decode(stored.read(0, (1, *stored.shape)[-2])).shape == (1, *stored.shape)[-2:]
    if engine.tokenizer.exists:
        tokens = engine.tokenizer.encode("abc é") + engine.tokenizer.encode_chat(HI)
        engine.tokenizer.decode([*tokens, *range(10)])
        engine.tokenizer.encode_document("abc")


def use_model_with(folder, change):
    """With other bytes in one of its files."""
    path, content = folder / change[0], change[1]
    before = path.read_bytes()
    path.write_bytes(content)
    try:
        use_model(folder)
    finally:
        path.write_bytes(before)


@parser(150)
def gguf_files(folder):
    def make(rng):
        keys, tensors = rng.choice(small.GGUF_KEYS), small.GGUF_TENSORS
        if (choice := rng.random()) < 0.3:
            return mutated_bytes(rng, (header := small.gguf_header(keys)) + small.GGUF_DATA, len(header))
        if choice < 0.5:
            name, numbers = rng.choice([*tensors]), [*(n % 2**32 for n in NUMBERS), 10, 16, 32, 64]
            shape = rng.choices((*numbers, *[32] * 20), k=rng.choice((1, 2, 2, 3)))
            record = [
                rng.choice((shape, tensors[name][0])),
                rng.choice((0, rng.randrange(42))),
                rng.choice(numbers[:9]),
            ]
            tensors = tensors | {rng.choice((name, name, mutated_text(rng, [*tensors]))): record}
        elif isinstance(changed := mutated_value(rng, small.GGUF_KEYS), dict):
            keys = changed
        return small.gguf_header(keys, tensors) + small.GGUF_DATA

    def read(content):
        (folder / "model.gguf").write_bytes(content)
        use_model(folder / "model.gguf")

    return make, read


@parser(100)
def model_configs(folder):
    scaling = {"factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_inner": 32, "n_positions": 64, "activation_function": "gelu"}
    changes = [
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **scaling}, "head_dim": 16},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 1e4, "attention_bias": False},
        {"model_type": "mistral", "sliding_window": 8, "layer_types": ["sliding_attention"]},
        {"model_type": "qwen2", **window},
        {"model_type": "qwen3", **window},
        {"model_type": "gpt2", **sizes},
        {"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 32, "mscale": 1, "mscale_all_dim": 1}},
        {"model_type": "phi3", "rope_scaling": {"type": "su", "short_factor": [1] * 8, "long_factor": [2] * 8}},
        {"model_type": "gemma4_text", "per_layer_config": {"0": {"head_dim": 16}}, "num_kv_shared_layers": 0},
        {"model_type": "deepseek_v3", "first_k_dense_replace": 0, "n_group": 2, "topk_group": 1, "kv_lora_rank": 8},
    ]
    configs = [small.CONFIG | change for change in (*changes[:3], *changes)]
    return lambda rng: ("config.json", mutated_json(rng, configs)), partial(use_model_with, small.write_folder(folder))


@parser(60)
def files_beside_the_config(folder):
    index = {"weight_map": dict.fromkeys(small.TENSORS, "part.safetensors")}
    files = {name: content for name, content in small.DESCRIPTION.items() if name not in ("config.json", "vocab.json")}
    files |= {"model.safetensors.index.json": index, "quantize_config.json": {}}
    small.write_folder(folder, description=small.DESCRIPTION | files)
    (folder / "model.safetensors").rename(folder / "part.safetensors")

    def make(rng):
        name = rng.choice([*files])
        return name, mutated_json(rng, [files[name]])

    return make, partial(use_model_with, folder)


@parser(60)
def byte_pair_files(folder):
    files = small.DESCRIPTION | {"added_tokens.json": {"<|start|>": small.TOKENS.index("<|start|>")}}
    del files["tokenizer.json"]
    files["config.json"] = small.CONFIG | {"model_type": "qwen2"}
    biases = {f"{small.LAYER}.self_attn.{x}_proj.bias": np.ones(small.WIDTH, np.float32) for x in "qkv"}
    small.write_folder(folder, small.TENSORS | biases, files)
    (folder / "merges.txt").write_text(merges := "#version: 0.2\na b\nab c\n")

    def make(rng):
        if (name := rng.choice([*files, "merges.txt"][2:])) in files:
            return name, mutated_json(rng, [files[name]])
        return name, mutated_text(rng, [merges]).encode(errors="surrogatepass")

    return make, partial(use_model_with, folder)


@parser(120)
def quantised_checkpoints(folder):
    def make(rng):
        settings, parts = rng.choice(small.QUANTISED)
        if rng.random() < 0.5:
            return mutated_value(rng, [settings]), parts
        name, other = rng.choice([*parts]), rng.choice([*rng.choice(small.QUANTISED)[1].values()])
        part, shape = parts[name], rng.choices((0, 1, 2, 4, 32), k=rng.randrange(4))
        damaged = np.resize(np.frombuffer(mutated_bytes(rng, part.tobytes()), "u1"), part.nbytes).view(part.dtype)
        changes = None, other, np.resize(part, shape), part[1:], part.T, part.astype(other.dtype)
        return settings, parts | {name: rng.choice((*changes, damaged.reshape(part.shape)))}

    def read(case):
        tensors = {name: values for name, values in small.TENSORS.items() if small.UP not in name}
        tensors |= {f"{small.UP}.{name}": part.copy() for name, part in case[1].items() if part is not None}
        config = small.CONFIG | {"quantization_config": case[0]}
        use_model(small.write_folder(folder, tensors, {"config.json": config}))

    return make, read


@parser(150)
def adapter_configs(folder):
    """The base model lies beside the adapter, so that no damaged name is looked for on the Hub."""
    factors = {f"{small.UP}.lora_A.weight": (2, small.WIDTH), f"{small.UP}.lora_B.weight": (small.WIDTH, 2)}
    factors |= {"model.embed_tokens.lora_embedding_A": (2, len(small.TOKENS))}
    factors |= {"model.embed_tokens.lora_embedding_B": (small.WIDTH, 2)}
    tensors = {f"base_model.model.{name}": small.normal(*shape) for name, shape in factors.items()}
    plain = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_rslora": False}
    inert = {"init_lora_weights": "gaussian", "use_dora": False, "target_modules": ["up_proj"], "revision": None}
    patterns = {"rank_pattern": r"layers\.[0-9]{1,2}\.mlp\.(up|down)_proj", "alpha_pattern": "^model.(embed|wte)_.+"}
    samples = [plain | inert, plain | {"use_rslora": True} | {key: {text: 2} for key, text in patterns.items()}]
    small.write_folder(folder, description=small.DESCRIPTION | {"adapter_config.json": plain})
    save_file(tensors, folder / "adapter_model.safetensors")

    def make(rng):
        if rng.random() < 0.6:
            return "adapter_config.json", mutated_json(rng, samples)
        table = {rng.choice([*patterns]): {mutated_text(rng, [*patterns.values()]): 2}}  # `mutated_json` spares keys.
        return "adapter_config.json", json.dumps(plain | table).encode()

    return make, partial(use_model_with, folder)


@parser(100)
def saved_models(folder):
    (folder / "config.json").write_bytes((small.SAVED / "config.json").read_bytes())
    tensors, raw = load_file(path := small.SAVED / "model.safetensors"), path.read_bytes()
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    manifest = json.loads(metadata["bitlathe.tensors"])

    def read(content):
        if isinstance(content, bytes):
            (folder / path.name).write_bytes(content)
        else:
            save_file(tensors, folder / path.name, metadata | {"bitlathe.tensors": content})
        use_model(folder)

    return (
        lambda rng: mutated_bytes(rng, raw) if rng.random() < 0.3 else json.dumps(mutated_value(rng, [manifest])),
        read,
    )


FORMATS = [
    "int4_g32",
    "uint3_g16x32",
    "fp8_e4m3fn_tensor",
    "fp5_e2m2_row",
    "e5m2fnuz_g8",
    "nf4",
    "Q4_K",
    "mxfp4",
    "f16",
    "trits_g128_h8",
]


def use_format(format):
    weight = bl.quantize(small.normal(3, 40), format)
    assert np.isfinite(weight.dequantize()).all() and from_json(to_json(weight.format)) == weight.format


@parser(300)
def format_names(folder):
    def read(case):
        role, name = case
        role(name)
        assert parse_format(str(parse_format(name))) == parse_format(name)
        use_format(name)

    return lambda rng: (rng.choice((weight_format, activation_format, cache_format)), mutated_text(rng, FORMATS)), read


@parser(150)
def format_declarations(folder):
    own = {
        "element": [-1, -0.3, 0, 0.2, 1],
        "group": [2, 16],
        "scale": {"element": "uint5", "group": 3, "scale": "f16"},
    }
    hashed = bl.Function(lambda code: (code * 37 >> 1 & 63) - 32, bits=4)
    elements = (
        *(bl.Radix([-1, 0, 1]), bl.Tables([[-3, 1], [-1, 3]]), bl.Codebook([[1, 1], [1, 3]], signs="each")),
        *(bl.Trellis([-3, 2, -1, 4], bits=1), bl.Trellis(hashed, bits=2), hashed),
    )
    declared = [to_json(bl.Format(element, 32, rotation=8)) for element in elements]
    for declaration in declared:  # As one is written by hand. A digest would refuse every change.
        declaration["element"].pop("digest", None)
    samples = [own, *declared, *(to_json(weight_format(name)) for name in (*FORMATS, "nvfp4"))]

    def read(content):
        (folder / "format.json").write_bytes(content)
        use_format(options.named_or_declared(str(folder / "format.json")))

    return lambda rng: mutated_json(rng, samples), read


@parser(300)
def weight_mixtures(folder):
    samples = ["int4_g32,down_proj=int6_g32", "iq4_nl, layers.0.*.[q,k]_proj=int8_g32,nf4", "*=f16,mlp.?p_proj=q8_0"]

    def read(text):
        for choice in options.split_weights([text]) or [[text]]:
            options.precision_of(choice, None, None).check_patterns(small.TENSORS)

    return lambda rng: mutated_text(rng, samples), read


@parser(2000)
def tool_calls(folder):
    """A reply that holds no call counts as refused. It must read the same whole and in pieces."""
    properties = {"a": {"type": "string"}, "b": {"anyOf": [{"type": "number"}, {"type": "string"}]}}
    tools = Tools.of([{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}])
    calls = [{"name": "f", "arguments": {"a": "x 'y'\n", "b": 1.5e30, "c": [True, {"d": None}]}}] * 2
    formats = [GENERIC, *_FORMATS.values()]

    def make(rng):
        format = rng.choice(formats)
        text = "<think>a</think> b " + format.write(calls[: 1 + (format.separator is not None)])
        return format, mutated_text(rng, [text, text.replace("e+30", "e+300")]), rng.randint(1, 9)

    def parts(format, pieces):
        reader = ReplyReader(ReplyForm(Thinking.POSSIBLE, tools=tools, calls=format))
        thoughts, answers, found = zip(*(reader.add(piece, not piece) for piece in (*pieces, "")), strict=True)
        return "".join(thoughts), "".join(answers), found[-1]

    def read(case):
        format, text, step = case
        whole = parts(format, filter(None, [text]))
        assert parts(format, (text[at : at + step] for at in range(0, len(text), step))) == whole
        if not json.loads(json.dumps([call.arguments for call in whole[2]], allow_nan=False)):
            raise bl.BitlatheError("no call")

    return make, read


@parser(1000)
def einsum_subscripts(folder):
    samples = {
        "ij,jk->ik": [(2, 3), (3, 4)],
        "...ii, ...i": [(5, 2, 2), (1, 2)],
        "aB...c,c->...Ba": [(2, 3, 4, 5), (1,)],
        "c(2x+r),kcr->kx": [(2, 9), (4, 2, 3)],
        "(x-r+2)(3*y),r": [(9, 7), (3,)],
    }

    def make(rng):
        text = rng.choice([*samples])
        return mutated_text(rng, [text]), samples[text]

    def read(case):
        text, shapes = case
        equation = parse_equation(text, shapes)
        if "(" not in text:
            assert np.einsum(text, *map(np.ones, shapes)).shape == tuple(equation.sizes[x] for x in equation.output)

    return make, read


@parser(500)
def index_expressions(folder):
    samples = [
        "C[i,j] += A[i,k] * B[j,k]",
        "y[i,j] += A[2*i + k - 1] * B[j,k]",
        "H[i,j] += A[i,k] * B[j,k]; y[i,j] = max(gelu(H[i,j]), -1.5e-3) / 2",
        "m[i] max= A[i,k]; y[i,j] += exp(A[i,k] - m[i]) * B[j,k];",
    ]
    others = ["i=16,j=64,k=96", "A=int8_g32,B=int4_g32", "32KiB"]

    def make(rng):
        texts, place = [rng.choice(samples), *others], rng.choice((0, 0, 0, 1, 2, 3))
        texts[place] = mutated_text(rng, [texts[place]] if place else samples)
        return texts, rng.random() < 0.05 and rng.choice(("memory", "target"))

    def read(case):
        (text, sizes, formats, memory), machine = case
        given = {"sizes": options.parse_sizes([sizes]), "formats": options.formats_of([formats])}
        machines = {"memory": options.parse_bytes(memory), "target": "haswell"}
        expression_graph(Statements.parse(text, **given))
        if machine:
            json.dumps(bl.explain(text, **given, **{machine: machines[machine]}).to_dict(), allow_nan=False)

    return make, read


@lang.kernel
def matmul(a, b, c):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            c[i, j] = 0
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]


@parser(100)
def schedules(folder):
    saved = json.loads((small.SAVED.parent / "schedule_v1.json").read_text())
    short = saved | {"steps": [{"step": "replace", "loop": "j", "instruction": "fma", "target": "haswell"}]}
    procedure = matmul.procedure(lang.f32[8, 10], lang.f32[10, 8], lang.f32[8, 8])

    def read(content):
        schedule = lang.Schedule.from_json(content)
        assert lang.Schedule.from_json(schedule.to_json()) == schedule and {schedule: repr(schedule)}
        str(procedure.apply(schedule))

    return lambda rng: mutated_json(rng, [saved, saved, short]), read


@parser(900)
def request_bodies(folder):
    edit_json(small.write_folder(folder) / "config.json", max_position_embeddings=2000)  # Tools take room.
    engine = Engine(folder, Precision(), threads=1)
    service = Service(engine, "m", queue=0)
    shared = {"model": "m", "max_tokens": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "stop": ["x"]}
    parts = [{"role": "system", "name": "s", "content": [{"type": "text", "text": "a"}]}]
    streamed = {"stream": True, "stream_options": {"include_usage": True}, "n": 1, "tools": []}
    schema = {"type": "object", "properties": {"a": {"type": "string", "format": "date"}}, "required": ["a"]}
    function, format = {"name": "f", "parameters": schema, "strict": True}, {"type": "json_schema", "schema": schema}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    called = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "2"}]
    penalised = {"min_p": 0.1, "repeat_penalty": 1.1, "presence_penalty": 1, "logit_bias": {"3": 1.5}, "echo": True}
    items = [{"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}, *HI]
    blocks = [{"type": "tool_use", "id": "1", "name": "f", "input": {}}, {"type": "tool_result", "content": "2"}]
    bodies = {
        ChatRequest: [
            shared | {"messages": parts, "logprobs": True, "top_logprobs": 2, "reasoning_effort": "low"},
            shared | streamed | {"messages": HI, "response_format": format, "chat_template_kwargs": {"a": 1}},
            shared
            | {"messages": called, "tools": [{"type": "function", "function": function}], "tool_choice": "required"},
        ],
        CompletionRequest: [
            shared | penalised | {"prompt": ["a", "b"], "logprobs": 1, "guided_regex": "a+[bc]"},
            shared | streamed | {"prompt": [[1, 2], [3]], "guided_choice": ["a", "b"]},
        ],
        ResponsesRequest: [
            {"input": items, "max_output_tokens": 2, "text": {"format": format}, "reasoning": {"effort": "low"}},
            {"input": "a", "max_output_tokens": 2, "tools": [{"type": "function", **function}], "tool_choice": "auto"},
        ],
        MessagesRequest: [
            {
                "messages": [{"role": "user", "content": blocks}],
                "system": "a",
                "max_tokens": 2,
                "stop_sequences": ["x"],
            },
            {
                "messages": HI,
                "max_tokens": 2,
                "tools": [{"name": "f", "input_schema": schema}],
                "tool_choice": {"type": "any"},
            },
        ],
    }

    def make(rng):
        kind = rng.choice([*bodies])
        return mutated_json(rng, bodies[kind]), kind

    def read(case):
        order = parse_body(*case)
        with service.admitting(order):
            replies = asyncio.run(service.replies(order))
        json.dumps(order.writer(replies, "m", engine.tokenizer).whole([*engine.stream(replies)]), allow_nan=False)

    return make, read


@parser(1000)
def ptx_text(folder):
    """A kernel of a few statements, from those of the emulator's other tests."""
    source = "".join(path.read_text() for path in sorted(ROOT.glob("tests/emulator/test_ptx_*.py")))
    declarations = [".global .align 4 .u32 table[2][2] = {{1, 2}, {3, 0x4}};", ".const .f32 x[] = {0f3F800000, 1.5};"]
    statements = [
        "{ .reg .b32 x<4>; top: @!%p1 bra top; }",
        "places: .branchtargets a, b; brx.idx %t, places; a: b: /* a */ .local .b8 own[8]; // b",
        *(text for text in re.findall(r"(?:@!?%p\d )?\b[a-z]+\.[^;\"\n]*;", source) if is_ptx(kernel(text))),
    ]

    def make(rng):
        if rng.random() < 0.2:
            return mutated_text(rng, [kernel(rng.choice(statements[:2]), declarations=rng.choice(declarations))])
        return kernel(mutated_text(rng, rng.choices(statements, k=2)), rng.choice(("sm_80", "sm_90a")))

    return make, ptx.parse


def is_ptx(text):
    try:
        return bool(ptx.parse(text))
    except ptx.EmulationError:
        return False


@parser(40)
def target_descriptions(folder):
    near = {"name": "near", "capacity": 4096, "bandwidth": 16, "units": [4, 4], "output_capacity": 512, "granule": 4}
    cached = {"name": "L1", "capacity": 32768, "bandwidth": 8.5, "units": 2, "granule": 64, "ways": 8}
    far = {"name": "far", "capacity": None, "bandwidth": 4}

    def make(rng):
        if rng.random() < 0.2:
            return mutated_text(rng, ["emulate:sm_90a", "neoverse-v1", "emulate:haswell", "gemmini"])
        own = {"name": "own", "gigahertz": 2}
        parts = [own, *(dict(level) for level in rng.choice(([near, far], [cached, far], [near, cached, far])))]
        key = rng.choice([*(part := rng.choice(parts))])
        part[key] = mutated_value(rng, [part[key]])
        return parts

    def read(case):
        if isinstance(case, str):
            return describe_target(case)
        target = bl.Target(levels=[bl.Level(**level) for level in case[1:]], **case[0])
        explanation = bl.explain("y[i] += A[i,k] * x[k]", sizes={"i": 64, "k": 96}, target=target)
        return str(explanation), explanation.to_html(), json.dumps(explanation.to_dict(), allow_nan=False)

    return make, read


class Hang(BaseException):
    """No handler of the code under test catches it."""


@contextmanager
def bounded():
    """A warning is a fault too. Time is the processor's, so that a busy machine makes no hang."""

    def give_up(*_):
        raise Hang

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, give_up)
    if (usage := Path("/proc/self/statm")).exists():
        mapped = int(usage.read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MOST_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
    try:
        with warnings.catch_warnings(action="error"):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def outcome(make, read, seed):
    case = make(random.Random(seed))
    try:
        with bounded():
            read(case)
    except bl.BitlatheError:
        return "refused"
    except BaseException as error:
        error.add_note(f"Seed {seed} made {case!r:.1500}")
        raise
    return "accepted"


@sweep_over("name", PARSERS)
def test_a_damaged_input_gives_a_result_or_a_clear_error(name, tmp_path):
    function, cases = PARSERS[name]
    make, read = function(tmp_path)
    assert {outcome(make, read, seed) for seed in range(cases)} == {"accepted", "refused"}


def campaign(seconds, names):
    for name in names or PARSERS:
        with tempfile.TemporaryDirectory() as folder:
            make, read = PARSERS[name][0](Path(folder))
            counts, places, end = Counter(), set(), time.process_time() + seconds
            while time.process_time() < end:
                try:
                    counts[outcome(make, read, counts.total())] += 1
                except KeyboardInterrupt:
                    raise
                except BaseException as error:
                    counts["faults"] += 1
                    last = traceback.extract_tb(error.__traceback__)[-1]
                    if (place := (type(error), last.filename, last.lineno)) not in places:
                        places.add(place)
                        traceback.print_exception(error, limit=-3, chain=False, file=sys.stdout)
            print(f"{name}: {counts.total()} cases, {dict(counts)}", flush=True)


if __name__ == "__main__":
    campaign(float(sys.argv[1]), sys.argv[2:])
