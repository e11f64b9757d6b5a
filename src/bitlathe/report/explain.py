"""`explain`, and the explanation that it returns."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from inspect import isfunction
from numbers import Integral
from typing import Any

import numpy as np

from bitlathe.analysis.access_patterns import Sizes
from bitlathe.analysis.findings import KernelFindings
from bitlathe.analysis.lower_bounds import SCOPE
from bitlathe.analysis.nest import Nest
from bitlathe.backends.listing import listing
from bitlathe.backends.registry import backend_for, has_backend
from bitlathe.errors import BitlatheError, TargetError
from bitlathe.formats.format import Format
from bitlathe.frontends.arrays import is_torch
from bitlathe.frontends.expressions.statements import is_expression
from bitlathe.graph.groups import Group
from bitlathe.graph.pipeline import lower
from bitlathe.ir.expr import Size
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.lang.functions import Function, plan_of
from bitlathe.llm.precision import Precision, WeightFormats
from bitlathe.progress import Progress, silent
from bitlathe.report import kernels
from bitlathe.report.findings import Findings, Fusion
from bitlathe.report.fusion import fusion_findings
from bitlathe.report.page import as_html
from bitlathe.report.subjects import Subject, of_expression, of_model
from bitlathe.report.text import as_text, machine_line
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import describe_target, host
from bitlathe.targets.nvidia import Gpu
from bitlathe.targets.target import Level, Target


class Explanation:
    """What `explain` returns. It prints as a report."""

    def __init__(self, findings: Findings, target: Target, groups: list[Group]) -> None:
        self._findings, self._target, self._groups = findings, target, groups

    def __str__(self) -> str:
        return as_text(self._findings)

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. One scratchpad adds exponent, lower_bound_bytes, traffic_bytes and tile."""
        found = self._findings.kernels
        if len(self._target.levels) > 2:
            return asdict(self._findings)
        tiles = {kernel.name: kernel.tiles[self._target.levels[0].name] for kernel in found}
        return {
            "exponent": max((kernel.exponent for kernel in found if kernel.exponent), default=None),
            "lower_bound_bytes": sum(kernel.calls * kernel.levels[0].lower_bound_bytes for kernel in found),
            "traffic_bytes": sum(kernel.calls * kernel.levels[0].traffic_bytes for kernel in found),
            "tile": tiles if len(found) > 1 else tiles[found[0].name],
        } | asdict(self._findings)

    def to_html(self) -> str:
        """One page that needs no other file, no script and no network."""
        return as_html(self._findings, self._target)

    def emit(self, stage: str) -> str:
        """Every kernel's code: "ir" as the template or the rules built it, "llvm" or "asm"."""
        return listing(self._groups, self._findings.sizes, backend_for(self._target), stage)


def explain(
    subject: str | os.PathLike[str] | Callable[..., Any],
    *,
    example_inputs: Any = None,
    options: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    formats: Mapping[str, str | Format] | None = None,
    weights: WeightFormats = None,
    head: str | Format | None = None,
    activations: str | Format | None = None,
    cache: str | Format | None = None,
    target: str | Target | None = None,
    memory: int | None = None,
) -> Explanation:
    """How an index expression or a model is scheduled, and how near that comes to the least data movement possible.

    An expression such as "C[i,j] += A[i,k] * B[j,k]" takes `sizes` by loop and `formats` by array, f32 by default. A
    model takes the formats that `LLM` does, and the sizes "tokens" and "context". `memory` stands for a machine with
    one scratchpad of so many bytes. Nothing is run.

    A PyTorch module, or a function of tensors, takes `example_inputs` and the `options` of `torch.compile`. It is run
    once, in PyTorch. A function of NumPy's arrays takes `example_inputs`, and is traced as by `lang.function`.
    """
    if callable(subject):
        if example_inputs is None or any(other is not None for other in (sizes, formats, head, cache, memory)):
            raise BitlatheError(
                "a module takes example_inputs, and no sizes, formats, head, cache or memory. Give those alone."
            )
        if not options and weights is activations is None and (call := _numpy_call(subject, example_inputs)):
            return _of_function(*call, describe_target(target))
        keywords = {"weights": weights, "activations": activations, "target": target}
        return _of_module(subject, example_inputs, options, keywords)
    if example_inputs is not None or options is not None:
        raise BitlatheError("example_inputs and options are a PyTorch module's. Give an expression or a model sizes.")
    precision = Precision.parse(weights, head, activations, cache=cache)
    return explained(subject, sizes, formats, precision, target, memory, silent)


def explained(
    name: str | os.PathLike[str],
    sizes: Mapping[str, int] | None,
    formats: Mapping[str, str | Format] | None,
    precision: Precision,
    target_name: str | Target | None,
    memory: int | None,
    progress: Progress,
) -> Explanation:
    target = _machine(target_name, memory)
    subject = _subject(
        name, sizes, formats, precision, backend_for(target if has_backend(target) else host()).target, progress
    )
    groups: list[Group] = []
    if has_backend(target):
        plan = lower(subject.graph(), backend_for(target), subject.lowering, "explain")
        found, groups = _compiled(plan.steps, subject.sizes, target, progress)
    else:
        found = _on_scratchpads(subject, target, memory is None, progress)
    progress("Choosing fusions", 0, 0)
    fusion = fusion_findings(subject.chain, subject.chain_names, target)
    findings = _findings(os.fspath(name), subject.sizes, target, found, fusion, memory is None)
    return Explanation(findings, target, groups)


def _numpy_call(subject: Any, examples: Any) -> tuple[Function, tuple[Any, ...], Mapping[str, Any]] | None:
    """The function and its arguments, unless it is PyTorch's to trace."""
    args = () if isinstance(examples, Mapping) else (*examples,) if isinstance(examples, tuple | list) else (examples,)
    kwargs = examples if isinstance(examples, Mapping) else {}
    if isinstance(subject, Function):
        return subject, args, kwargs
    values = *args, *kwargs.values()
    is_numpy = any(isinstance(each, np.ndarray) for each in values) and not any(map(is_torch, values))
    return (Function(subject), args, kwargs) if is_numpy and isfunction(subject) else None


def _of_function(function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: Target) -> Explanation:
    found, groups = _compiled(plan_of(function, args, kwargs, backend_for(target)).steps, {}, target, silent)
    name = getattr(function, "__name__", "function")
    return Explanation(_findings(name, {}, target, found, Fusion([], [], []), has_speeds=True), target, groups)


def _of_module(
    module: Any, examples: Any, options: Mapping[str, Any] | None, keywords: Mapping[str, Any]
) -> Explanation:
    try:
        from bitlathe.report.modules import of_module  # Nothing else needs PyTorch.
    except ModuleNotFoundError as error:
        raise BitlatheError(
            f"explaining a function needs {error.name}. Install Bitlathe with its [torch] extra."
        ) from error
    divided = of_module(module, examples, options, keywords)
    found, groups = _compiled(divided.groups, {}, target := divided.target, silent)
    findings = _findings(divided.name, {}, target, found, Fusion([], [], []), has_speeds=True)
    return Explanation(replace(findings, fallbacks=divided.fallbacks), target, groups)


def _findings(
    name: str, sizes: dict[str, int], target: Target, found: list[KernelFindings], fusion: Fusion, has_speeds: bool
) -> Findings:
    bandwidth = target.levels[-1].bandwidth * target.gigahertz * 1e9 if has_speeds else None
    seconds = sum(kernel.calls * (kernel.predicted_seconds or 0) for kernel in found) if has_speeds else None
    return Findings(name, sizes, target.name, machine_line(target), bandwidth, found, seconds, fusion, SCOPE)


def _machine(target: str | Target | None, memory: int | None) -> Target:
    if memory is None:
        return describe_target(target)
    if target is not None:
        raise TargetError("a memory size stands for a machine of its own. Give either that or a target.")
    if isinstance(memory, bool) or not isinstance(memory, Integral) or not 0 < memory < 2**56:
        raise TargetError(
            f"a memory of {memory!r:.40} bytes cannot hold a tile. Use a positive whole number, below 2**56."
        )
    return Target("one scratchpad", [Level("scratchpad", memory, 1), Level("memory", None, 1)])


def _subject(
    name: str | os.PathLike[str],
    sizes: Mapping[str, int] | None,
    formats: Mapping[str, str | Format] | None,
    precision: Precision,
    target: Cpu | Gpu,
    progress: Progress,
) -> Subject:
    if not isinstance(name, str | os.PathLike):
        raise BitlatheError(
            f"cannot explain a {type(name).__name__}. Pass an index expression, a model's name or a module."
        )
    for argument, given in (("sizes", sizes), ("formats", formats)):
        if not isinstance(given, Mapping | None):
            raise BitlatheError(f"{argument} is {given!r:.40}. Pass a dict, by name.")
    if is_expression(name):
        if precision != Precision():
            raise BitlatheError("weights, head, activations and cache are a model's. Give an expression formats.")
        return of_expression(os.fspath(name), sizes or {}, formats or {})
    if formats:
        raise BitlatheError("formats are an expression's. Give a model weights, head or activations.")
    return of_model(name, sizes or {}, precision, target, progress)


def _compiled(
    every: Iterable[Group], sizes: Sizes, target: Target, progress: Progress
) -> tuple[list[KernelFindings], list[Group]]:
    """Groups that share their code and their sizes are one kernel, called several times."""
    alike: dict[object, list[Group]] = {}
    for group in every:
        print_ = fingerprint(group)
        alike.setdefault((print_.digest, *(p for p in print_.parameters if isinstance(p, Size))), []).append(group)
    found, groups = [], []
    for done, (group, *others) in enumerate(alike.values()):
        progress("Scheduling", done, len(alike))
        found += backend_for(target).findings(group, 1 + len(others), sizes)
        groups.append(group)
    return found, groups


def _on_scratchpads(subject: Subject, target: Target, has_speeds: bool, progress: Progress) -> list[KernelFindings]:
    """Nests that differ only in their arrays' names are one kernel, called several times."""
    alike: dict[Nest, list[tuple[str, Nest, Nest]]] = {}
    for entry in subject.nests:
        alike.setdefault(_numbered(entry[1]), []).append(entry)
    found = []
    for done, ((name, nest, bounded), *others) in enumerate(alike.values()):
        progress("Scheduling", done, len(alike))
        found.append(kernels.on_scratchpads(name, 1 + len(others), nest, bounded, target, has_speeds))
    return found


def _numbered(nest: Nest) -> Nest:
    """The nest with its arrays named by first use, which still tells `A * A` from `A * B`."""
    names = [access.array for access in nest.accesses]
    return replace(nest, accesses=tuple(replace(a, array=str(names.index(a.array))) for a in nest.accesses))
