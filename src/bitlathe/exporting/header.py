"""The C header: an export's interface, and the code that checks the CPU, maps the weights and starts the threads."""

import re
import textwrap
from dataclasses import dataclass
from importlib.resources import files
from typing import Final

import jinja2

from bitlathe.exporting import weights_file
from bitlathe.exporting.image import Base, Image
from bitlathe.exporting.subjects import Subject
from bitlathe.ir.affine import bounds
from bitlathe.ir.expr import Binary, Buffer, Const, Expr, Op, Size, lift
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import bf16, boolean, f16, f32, f64
from bitlathe.ir.walk import substitute
from bitlathe.runtime.memory import ALIGNMENT
from bitlathe.runtime.pool import MOST_THREADS
from bitlathe.runtime.pool_kernels import ROW_WORDS, Row, TableColumn
from bitlathe.targets import amx, features
from bitlathe.targets.cpu import Cpu

MARK: Final = "/* Written by Bitlathe"
_C_TYPES: Final = {f64: "double", f32: "float", f16: "uint16_t", bf16: "uint16_t", boolean: "uint8_t"}


@dataclass(frozen=True, slots=True)
class _Array:
    name: str
    type: str
    layout: str
    count: str
    limit: int | None


def identifier(text: str) -> str:
    """The C identifier that is most like a text."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"bitlathe_{name}".rstrip("_")


def prefix_for(file_name: str) -> str:
    """The prefix of an export's C names. It avoids X and the like, since unistd.h has macros such as X_OK."""
    name = identifier(file_name)
    return f"bitlathe_{name}" if name.upper() in ("F", "R", "W", "X") else name


def header_text(subject: Subject, image: Image, name: str, cpu: Cpu) -> str:
    def c(expr: Expr) -> str:
        return _c_expression(simplify(substitute(expr, {size: lift(n) for size, n in subject.fixed_sizes.items()})))

    def arrays(prefix: str, buffers: dict[str, Buffer]) -> list[_Array]:
        """A prefix keeps their names clear of C's keywords and of anyone's macros."""
        names = [f"{prefix}_{identifier(given)}" for given in buffers]
        return [
            _Array(
                own if names.count(own) == 1 else f"{own}_{number}",
                _C_TYPES.get(buffer.dtype) or f"{buffer.dtype.numpy.name}_t",
                f"{buffer.dtype}[{', '.join(map(c, buffer.shape))}]",
                c(buffer.nbytes // buffer.dtype.nbytes),
                subject.limits.get(buffer),
            )
            for number, (own, buffer) in enumerate(zip(names, buffers.values(), strict=True))
        ]

    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    family = cpu.machine.family
    return environment.from_string(files(__package__).joinpath("header.h.jinja").read_text()).render(
        mark=MARK, name=name, NAME=name.upper(), cpu=cpu, family=family, image=image,
        description=textwrap.wrap(subject.description, 112),
        sizes=[size.name for size in subject.sizes],
        conditions=[*map(c, subject.conditions)],
        inputs=arrays("in", subject.inputs),
        outputs=arrays("out", subject.outputs),
        has_fault=bool(subject.fault),
        regions=[*map(c, image.regions)],
        features=features, uses_tiles=amx.FEATURES[0] in family.features, is_darwin="darwin" in cpu.machine.triple,
        weights_file=weights_file, Base=Base, Row=Row, TableColumn=TableColumn,
        ROW_WORDS=ROW_WORDS, ALIGNMENT=ALIGNMENT, MOST_THREADS=MOST_THREADS,
    )  # fmt: skip


def _c_expression(expr: Expr) -> str:
    match expr:
        case Const(value):
            return str(value)
        case Size(name):
            return name
        case Binary(op, a, b):
            left, right = (f"({_c_expression(x)})" if isinstance(x, Binary) else _c_expression(x) for x in (a, b))
            if op in (Op.ADD, Op.SUB, Op.MUL, Op.LT, Op.LE):
                return f"{left} {op.value} {right}"
            if op in (Op.MIN, Op.MAX):
                return f"{left} {'<' if op is Op.MIN else '>'} {right} ? {left} : {right}"
            if op is Op.FLOOR_DIV and bounds(a).low >= 0 and bounds(b).low > 0:  # Then C's division agrees.
                return f"{left} / {right}"
    raise AssertionError(f"C cannot give the size {expr}")
