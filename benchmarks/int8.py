"""ResNet-50 and BERT in int8, beside OpenVINO and ONNX Runtime, each quantised by its own tool from the same inputs.

Accuracy is the KL divergence from the f32 model's predictions, on inputs that calibrated nothing.
"""

import argparse
import copy
import pydoc_data.topics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final

import matplotlib.cbook
import matplotlib.image
import sklearn.datasets
import torch
import transformers
from first_output import Network
from method import OURS, in_turn, print_table, rate_of

import bitlathe.torch

_CALIBRATING: Final = 32
_TESTING: Final = 48
_TOKENS: Final = 128
# Without VNNI the fastest product of bytes saturates, unless weights have 7 bits. ONNX Runtime's manual advises those.
_SATURATES: Final = "vnni" not in Path("/proc/cpuinfo").read_text()

Side = Callable[[Any], Any]


def _resnet() -> tuple[Any, Side, list[Any]]:
    """The network, what turns its result into logits, and its inputs: random crops of three photographs."""
    hopper = matplotlib.image.imread(str(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    photographs = [torch.tensor(each) for each in (*sklearn.datasets.load_sample_images().images, hopper)]

    def crop(number: int) -> Any:
        pixels = (photographs[number % 3].permute(2, 0, 1) / 255 - 0.45) / 0.225
        side = int(torch.randint(150, 420, ()))
        top, left = (int(torch.randint(extent - side, ())) for extent in pixels.shape[1:])
        return torch.nn.functional.interpolate(
            pixels[None, :, top : top + side, left : left + side], 224, mode="area"
        ).contiguous()

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Network(model).eval(), lambda logits: logits, [*map(crop, range(_CALIBRATING + _TESTING))]


def _bert() -> tuple[Any, Side, list[Any]]:
    """The inputs are passages of Python's manual. The head that predicts tokens stays in f32, and is not timed."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name := "google-bert/bert-base-uncased")
    model: Any = transformers.AutoModelForMaskedLM.from_pretrained(name).eval()
    texts = pydoc_data.topics.topics.values()
    rows = (
        tokenizer(text[start:], truncation=True, max_length=_TOKENS, return_tensors="pt").input_ids
        for start in (0, 1500)
        for text in texts
    )
    return (
        Network(model.bert).eval(),
        model.cls,
        [row for row in rows if row.shape[1] == _TOKENS][: _CALIBRATING + _TESTING],
    )


def ours(name: str, network: Any, inputs: Sequence[Any]) -> Any:
    options: Any = {"activations": "int8_g128"} if name == "BERT" else {"calibrate": inputs}
    return bitlathe.torch.quantize(copy.deepcopy(network), "int7" if _SATURATES else "int8", **options)


def _openvino(name: str, path: Path, inputs: Sequence[Any], threads: int) -> Side:
    import nncf
    import openvino

    options = (
        {"model_type": nncf.ModelType.TRANSFORMER} if name == "BERT" else {"preset": nncf.QuantizationPreset.MIXED}
    )
    model = nncf.quantize(openvino.Core().read_model(path), nncf.Dataset([x.numpy() for x in inputs]), **options)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: torch.from_numpy(request.infer([x.numpy()])[0])


def _onnx_runtime(name: str, path: Path, inputs: Sequence[Any], threads: int) -> Side:
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds: Iterator[Any] = ({"x": x.numpy()} for x in inputs)

        def get_next(self) -> Any:
            return next(self.feeds, None)

    options = {"per_channel": True, "reduce_range": _SATURATES}
    quantization.quant_pre_process(path, prepared := path.with_stem("prepared"), skip_symbolic_shape=True)
    if name == "BERT":
        quantization.quantize_dynamic(prepared, quantized := path.with_stem("int8"), ["MatMul"], **options)
    else:
        quantization.quantize_static(
            prepared,
            quantized := path.with_stem("int8"),
            Reader(),
            activation_type=quantization.QuantType.QUInt8,
            **options,
        )
    (settings := onnxruntime.SessionOptions()).intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(quantized, settings, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


NETWORKS: Final = {"ResNet-50": _resnet, "BERT": _bert}


@torch.no_grad()  # type: ignore[untyped-decorator]
def compare(name: str, rounds: int) -> list[str]:
    torch.manual_seed(0)
    (network, head, inputs), threads = NETWORKS[name](), torch.get_num_threads()
    calibrating, testing = inputs[:_CALIBRATING], inputs[_CALIBRATING:]
    sides = {
        OURS: torch.compile(
            ours(name, network, calibrating), backend="bitlathe", options={"fallback": False, "freeze": True}
        )
    }
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(network, (inputs[0],), path := Path(folder, "network.onnx"), input_names=["x"], dynamo=False)
        sides |= {
            side: make(name, path, calibrating, threads)
            for side, make in (("OpenVINO", _openvino), ("ONNX Runtime", _onnx_runtime))
        }

    def predictions(run: Side) -> Any:
        return torch.cat([head(run(x)).log_softmax(-1).flatten(0, -2)[:16] for x in testing])

    expected, rates = (
        predictions(network),
        in_turn({side: rate_of(partial(run, testing[0]), 1e9) for side, run in sides.items()}, rounds),
    )
    divergences = {side: (expected.exp() * (expected - predictions(run))).sum(-1).mean() for side, run in sides.items()}
    return [
        name,
        *(f"{1000 / rates[side]:.1f} ({rates[OURS] / rates[side]:.2f}), KL {divergences[side]:.3f}" for side in sides),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="*", choices=NETWORKS, default=[*NETWORKS])
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    print_table(
        ["Milliseconds", OURS, "OpenVINO", "ONNX Runtime"], [compare(name, given.rounds) for name in given.networks]
    )


if __name__ == "__main__":
    main()
