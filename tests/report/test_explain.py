import json
import re
from html.parser import HTMLParser

import pytest

import bitlathe as bl
from tests.support.commands import bitlathe
from tests.support.nests import ATTENTION, MATMUL, MLP, SKEW, convolution
from tests.support.sampling import sweep_over

CUBE = dict.fromkeys("ijk", 1024)
MARKUP = '<script>alert(1)</script><img src="x">'


def accelerator(name="tile array", buffer="buffer"):
    levels = [
        bl.Level("registers", 256, 16),
        bl.Level(buffer, 16 << 10, 64, units=(4, 4)),
        bl.Level("DRAM", None, 8),
    ]
    return bl.Target(name, levels, gigahertz=0.5)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_one_scratchpad_gives_the_known_answer_as_json():
    result = bitlathe("explain", MATMUL, "--sizes", "i=1024,j=1024,k=1024", "--memory", 4 * 4224, "--json")
    found = json.loads(result.stdout)
    assert (found["exponent"], found["traffic_bytes"]) == (1.5, 4 * 34_603_008)
    assert found["lower_bound_bytes"] == pytest.approx(4 * 33_033_672, abs=4)
    assert found["tile"] == {"i": 64, "j": 64, "k": 1}
    assert found == json.loads(json.dumps(bl.explain(MATMUL, sizes=CUBE, memory=4 * 4224).to_dict()))


def test_statements_are_one_kernel_only_if_they_share_arrays_alike():
    text = "C[i,j] += A[i,k] * B[k,j]; D[i,j] += A[i,k] * A[k,j]; E[i,j] += B[i,k] * A[k,j]"
    found = bl.explain(text, sizes=dict.fromkeys("ijk", 16), memory=1 << 16).to_dict()
    assert [(kernel["name"], kernel["calls"]) for kernel in found["kernels"]] == [("C", 2), ("D", 1)]
    assert found["lower_bound_bytes"] == (3 + 2 + 3) * 16 * 16 * 4


def test_formats_set_each_arrays_width():
    formats = {"A": "f16", "B": "int4_g32"}
    found = bl.explain(MATMUL, sizes=dict.fromkeys("ijk", 64), formats=formats, memory=1 << 20).to_dict()
    assert found["traffic_bytes"] == found["lower_bound_bytes"] == 64 * 64 * (32 + 16 + 4.5) / 8


@pytest.mark.parametrize(
    ("text", "sizes", "exponent"),
    [
        (MATMUL, dict.fromkeys("ijk", 61), 1.5),
        (SKEW, dict.fromkeys("ijk", 40), 2),
        (convolution(2), {"b": 1, "k": 8, "c": 4, "x": 9, "y": 9, "r": 3, "s": 3}, 2),
        ("O[i,r] += X[i,j,k] * B[j,r] * C[k,r]", dict.fromkeys("ijkr", 16), 5 / 3),
    ],
)
def test_the_simulated_traffic_lies_between_the_bound_and_the_model(text, sizes, exponent):
    found = bl.explain(text, sizes=sizes, memory=1024).to_dict()
    assert found["exponent"] == pytest.approx(exponent)
    assert found["lower_bound_bytes"] <= found["kernels"][0]["levels"][0]["simulated_bytes"] <= found["traffic_bytes"]


@pytest.mark.parametrize(("target", "instruction"), [("znver3", "vpmaddubsw"), ("icelake-server", "vpdpbusd")])
def test_a_cpus_report_names_every_choice(target, instruction):
    options = ["--sizes", "i=16,j=4096", "--sizes", "k=4096", "--formats", "A=int8_g32,B=int4_g32", "--target", target]
    report = bitlathe("explain", "C[i,j] += A[i,k] * B[j,k]", *options).stdout
    for line in (f"instruction +{instruction}", "decoder +int4_g32 packed as", r"tile, registers +i=\d+, j=\d+"):
        assert re.search(line, report), report
    assert re.search(r"predicted +[\d.]+ [mu]s(.|\n)*L1.*\n.*L2.*\n.*L3.*\n(.|\n)*Strassen", report)


def assert_never_below_the_bound(explanation):
    levels = [level for kernel in explanation.to_dict()["kernels"] for level in kernel["levels"]]
    assert levels and all(0 < level["lower_bound_bytes"] <= level["traffic_bytes"] for level in levels), explanation


def test_a_machine_of_ones_own_is_scheduled_at_every_level():
    explanation = bl.explain(MATMUL, sizes=CUBE, target=accelerator())
    (kernel,) = explanation.to_dict()["kernels"]
    assert_never_below_the_bound(explanation)
    assert [*kernel["tiles"]] == ["registers", "4 x 4 units of buffer", "buffer"]
    assert kernel["predicted_seconds"] == pytest.approx(1024**3 / 16 / 0.5e9, rel=0.05)  # Its units are kept busy.


@pytest.mark.parametrize("target", ["znver3", "gemmini"])
@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        (MATMUL, {"i": 1021, "j": 1, "k": 4096}),
        (convolution(1), {"b": 1, "k": 64, "c": 32, "x": 28, "y": 28, "r": 3, "s": 3}),
        (MLP, {"t": 2048, "d": 64, "f": 256, "e": 64}),
        (ATTENTION, {"i": 512, "j": 512, "d": 64, "e": 64}),
    ],
    ids=["matvec", "convolution", "mlp", "attention"],
)
def test_no_level_is_said_to_beat_its_bound(text, sizes, target):
    assert_never_below_the_bound(bl.explain(text, sizes=sizes, target=target))


@sweep_over("sizes", [None, {"tokens": 1, "context": 300}])
@pytest.mark.parametrize("machine", [{}, {"memory": 4096}], ids=str)
def test_a_whole_model(tiny, sizes, machine):
    explanation = bl.explain(tiny, weights="int4_g32", sizes=sizes, **machine)
    assert_never_below_the_bound(explanation)
    assert all(name in str(explanation) for name in ("down_proj", "attention", "lm_head", "would share tiles"))


def test_the_code_of_every_kernel_can_be_printed():
    explanation = bl.explain(MATMUL, sizes=CUBE, target="generic")
    assert "in parallel(" in explanation.emit("ir") and "define " in explanation.emit("llvm")
    assert "ret" in explanation.emit("asm")


def test_the_page_stands_alone_and_keeps_names_as_text(tiny_copy, tmp_path):
    folder = tiny_copy.rename(tmp_path / MARKUP.replace("/", ""))
    assert bitlathe("explain", folder, "--html", tmp_path / "page.html").returncode == 0
    hostile = bl.explain(MLP, sizes=dict.fromkeys("tdfe", 8), target=accelerator(MARKUP, MARKUP))
    for html, name in (((tmp_path / "page.html").read_text(), folder.name), (hostile.to_html(), MARKUP)):
        page = Page(html)
        assert name in page.text and {"script", "img", "link"}.isdisjoint(page.tags)
        assert page.tags.count("svg") == 2 and page.tags.count("polyline") >= 3
        assert all(link.startswith("#") for link in page.links)


@pytest.mark.parametrize(
    ("text", "message", "rest"),
    [
        ("C[i,j] += A[i,k] * B[k,j", "expected ',' or ']', but the expression ends", ""),
        ("C[i,j] A[i,k]", "expected '+=', 'max=' or '='", "A[i,k]"),
        ("C[i,j] += A[i,k] * * B[k,j]", "expected an array or a number", "* B[k,j]"),
        ("C[i,j] += A[i*k] * B[k,j]", "not affine: it multiplies two loops", "i*k] * B[k,j]"),
        ("C[i,j] += A[i//2,k]", "not affine: it uses //", "//2,k]"),
        ("C[i,j] += A[P[i],k]", "not affine: it looks up an array", "[i],k]"),
        ("C[i,j] += A[i,k] * B[n,j]", "no size is given for n", "B[n,j]"),
        ("C[i,j] = A[i,k]", "Use '+=' to sum", "C[i,j] = A[i,k]"),
        ("C[i,j] += C[i,k]", "written after it is used", "C[i,j] += C[i,k]"),
        ("C[i,j] += A[i,k] * A[j]", "has 1 subscripts here, but 2", "A[j]"),
        ("C[i,j] += sin(A[i,k])", "unknown function sin", "sin(A[i,k])"),
        ("C[a,b,c,d,e,f,g] += A[h,i,j,k,l,m]", "13 loops, and the limit is 12", "A[h,i,j,k,l,m]"),
        ("C[i] += " + "*".join(f"{a}[i]" for a in "ABDEFGHIJK"), "11 arrays, and the limit is 10", "K[i]"),
    ],
)
def test_a_faulty_expression_is_pointed_at(text, message, rest):
    with pytest.raises(bl.BitlatheError) as caught:
        bl.explain(text, sizes=CUBE, memory=4096)
    complaint, shown, caret = str(caught.value).split("\n")
    assert message in complaint and shown[caret.index("^") :] == rest


@sweep_over(
    ("options", "message"),
    [
        ("--sizes i=4,j=4,k=4 --memory 11", "too small for one tile: it has 11 bytes .* needs 12"),
        ("--sizes i=4,j=4,k=0", "the size of k is 0"),
        ("--sizes i=4,j=4,k=4,q=4", "has no loop 'q'"),
        ("--sizes i=4,j,k=4", "'j', which is no name=value"),
        ("--sizes i=4,j=4,k=4 --formats A=int9", "for A: format 'int9'"),
        ("--sizes i=4,j=4,k=4 --memory lots", "Give whole bytes"),
        ("--sizes i=4,j=4,k=4 --target gemmini --emit asm", "only scheduled and simulated"),
        ("--sizes i=4,j=4,k=4 --html /nowhere/page.html", "cannot write"),
    ],
)
def test_a_mistaken_option_is_named(options, message):
    result = bitlathe("explain", MATMUL, *options.split())
    assert (result.returncode, result.stdout) == (1, "") and "Traceback" not in result.stderr
    assert re.search(f"^error: .*{message}", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda: bl.Level("L1", -1, 1), "capacity is -1"),
        (lambda: bl.Level("L1", 64, float("nan")), "bandwidth is nan"),
        (lambda: bl.Level("L1", 64, 1, units=(4, 0)), "units is 0"),
        (lambda: bl.Level("L1", 64, 1, granule=64, ways=2), "a granule for each way"),
        (lambda: bl.Target("chip", [bl.Level("DRAM", None, 1)]), "1 levels"),
        (lambda: bl.Target("chip", [bl.Level("DRAM", None, 1), bl.Level("L1", 64, 1)]), "from the nearest"),
        (lambda: bl.einsum("i", [1.0], target=accelerator()), "scheduled and simulated, not run"),
    ],
)
def test_a_mistaken_target_is_named(describe, message):
    with pytest.raises(bl.BitlatheError, match=message):
        describe()
