"""A GGUF model in Hugging Face's terms: its config, and its tensors' names and order."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Final, TypeAlias

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.experts import MOST_EXPERTS
from bitlathe.checkpoints.gguf.file import File
from bitlathe.checkpoints.gguf.views import View
from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.errors import ModelError

Names: TypeAlias = Mapping[str, str]
Step: TypeAlias = Callable[[View], View]

_MOST_LAYERS: Final = 1024
_GGUF_NAME: Final = re.compile(r"(?:blk\.(0|[1-9][0-9]{0,8})\.)?(.+?)(\.weight|\.bias)?")
_EXPERT: Final = re.compile(r"(?<=\.experts\.)[0-9]+")
_PREDICTORS: Final = "nextn_predict_layers"  # The last layers, which only draft further tokens.
_PROJECTION: Final = "nextn.eh_proj"
MULTI_TOKEN_HEAD: Final = {
    _PROJECTION: "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
}
_TOWERS: Final = ("vision.", "mm.")  # A file of the text model alone may keep the settings of these.
# A key that an architecture does not declare is refused, unless it has one of these values.
_HARMLESS: Final[dict[str, tuple[Any, ...]]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),  # Softmax.
    "pooling_type": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
}


class Translation:
    """What every architecture's translation does. A subclass declares its names, and what the converter changed."""

    model_type: ClassVar[str]
    keys: ClassVar[Names]  # From config.json's to GGUF's, without the architecture's name.
    other_keys: ClassVar[tuple[str, ...]] = ()  # Those that `derived` follows, and those that cannot change a result.
    # From GGUF's name of a module, or of one tensor, to Hugging Face's. In the latter, {} stands for each expert.
    names: ClassVar[Names]
    layer_names: ClassVar[Names]
    layer_prefix: ClassVar[str] = "model.layers"

    def __init__(self, file: File, settings: Config) -> None:
        self.file, self.settings = file, settings
        known = {*self.keys.values(), *self.other_keys, "block_count", _PREDICTORS}
        for key in settings.values:
            if key not in known and not key.startswith(_TOWERS):
                settings.require(key, *_HARMLESS.get(key, (None,)))
        self._blocks = settings.count("block_count")
        if self._blocks > _MOST_LAYERS:
            raise settings.invalid("block_count", f"at most {_MOST_LAYERS}")
        self.depth = self._blocks - (settings.index(_PREDICTORS, self._blocks) if _PREDICTORS in settings else 0)

    def derived(self) -> dict[str, Any]:
        """The settings of the config that are not just a key under another name."""
        return {}

    def inner_names(self) -> Names:
        """`layer_names`, for an architecture in which they depend on the file."""
        return self.layer_names

    def fused(self, module: str, layer: int) -> Mapping[str, Step]:
        """If a layer's module holds others, GGUF's name for each, and how to cut it out."""
        return {}

    def undo(self, name: str, view: View) -> View:
        """The tensor that the converter was given. `name` is GGUF's, without the layer's prefix."""
        return view

    def is_unused(self, module: str, layer: int | None) -> bool:
        """Whether a tensor is no weight of the model. `layer` is None outside the layers."""
        if layer is None or not self.depth <= layer < self._blocks:
            return False
        names = self.inner_names()
        is_head = (
            layer == self.depth and _PROJECTION in names and f"blk.{layer}.{_PROJECTION}.weight" in self.file.tensors
        )
        return not (is_head and (module in names or f"{module}.bias" in names))

    def has(self, name: str) -> bool:
        """Whether the file has a tensor of this name, in any layer or outside them."""
        return any(each in self.file.tensors for each in (name, *(f"blk.{i}.{name}" for i in range(self.depth))))

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """A setting that is either one whole number, or one for each layer."""
        if isinstance(self.settings.values.get(key), list):
            return self.settings.items(key, int, self._blocks)[: self.depth]
        return [self.settings.whole(key, default)] * self.depth

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each layer: the file's list, or else all but the last of each period. A period of 0 sets all."""
        if isinstance(flags := self.settings.values.get(key), list):
            kind = type(flags[0]) if flags and type(flags[0]) is bool else int
            return [*map(bool, self.settings.items(key, kind, self._blocks, self.depth)[: self.depth])]
        period = self.settings.whole(key, period)
        return [not period or (layer + 1) % period != 0 for layer in range(self.depth)]

    def config(self) -> Config:
        settings, tensors = self.settings, self.file.tensors
        values: dict[str, Any] = {"model_type": self.model_type, "num_hidden_layers": self.depth}
        if embedding := tensors.get("token_embd.weight"):
            values["vocab_size"] = embedding.shape[0]
        for key, own in self.keys.items():
            if own.endswith("epsilon"):  # Unlike config.json, GGUF gives it no default.
                values[key] = settings.number(own)
            elif own in settings:
                values[key] = settings.values[own]
        values |= {"tie_word_embeddings": "output.weight" not in tensors, **self.derived()}
        spellings = {key: settings.spell(own) for key, own in {"num_hidden_layers": "block_count", **self.keys}.items()}
        return Config(settings.source, values, lambda key: spellings.get(key, key))

    def tensors(self) -> Tensors:
        source, openers = self.settings.source, dict[str, Callable[[], Stored]]()
        for own in self.file.tensors:
            for name, opener in self.openers(own):
                if openers.setdefault(name, opener) is not opener:
                    raise ModelError(f"{source} has {self._spelling(name)} twice, once in {own}. Convert it again.")
        identity = " ".join(part.stamp for part in self.file.parts)
        return Tensors(openers, identity, source, f"the metadata of {source}", self._spelling)

    def openers(self, own: str) -> Iterator[tuple[str, Callable[[], Stored]]]:
        """Each of the model's tensors that lies in one of the file's."""
        match = _GGUF_NAME.fullmatch(own)
        layer, module, suffix = match.groups("") if match else ("", "", "")
        if self.is_unused(module, int(layer) if layer else None):
            return
        prefix, table = (f"{self.layer_prefix}.{layer}.", self.inner_names()) if layer else ("", self.names)
        parts = self.fused(module, int(layer)) if layer and int(layer) < self.depth else {}
        for part, cut in (parts or {module: _whole}).items():
            name = table.get(part + suffix) or (table[part] + suffix if suffix and part in table else None)
            if not name or (own == "output.bias" and not self.has("output.weight")):
                source = self.settings.source
                raise ModelError(f"{source} has the tensor {own}, which is not implemented. Use a model without it.")
            for expert in range(self._count_experts(own)) if "{}" in name else (None,):
                yield prefix + name.format(expert), partial(self._open, own, expert, cut, part + suffix)

    def _open(self, own: str, expert: int | None, cut: Step, name: str) -> Stored:
        view = View.of(self.file.tensors[own])
        return self.undo(name, cut(view if expert is None else view.at(expert))).stored()

    def _count_experts(self, own: str) -> int:
        settings, shape = self.settings, self.file.tensors[own].shape
        count = settings.index("expert_count", MOST_EXPERTS + 1)
        if len(shape) < 2 or shape[0] != count:
            raise ModelError(
                f"{own} in {settings.source} has shape {shape}, but {settings.spell('expert_count')} says that it "
                f"holds {count} experts. Download or convert the model again."
            )
        return count

    def _spelling(self, name: str) -> str:
        """GGUF's name for a tensor, with the index of an expert after it."""
        match = re.fullmatch(rf"{re.escape(self.layer_prefix)}\.([0-9]+)\.(.+)", name)
        prefix, inner, table = (f"blk.{match[1]}.", match[2], self.inner_names()) if match else ("", name, self.names)
        index = "".join(f"[{expert}]" for expert in _EXPERT.findall(inner))
        inner = _EXPERT.sub("{}", inner)
        module = inner.rpartition(".")[0]
        found = (own + inner.removeprefix(new) for own, new in table.items() if new in (inner, module))
        return next((prefix + own + index for own in found), name)


def cuts(sizes: Sequence[int], *modules: str) -> dict[str, Step]:
    """The steps that cut a fused tensor into these modules, whose rows take turns in segments of these sizes."""
    return {module: partial(_segment, sizes, number) for number, module in enumerate(modules)}


def _segment(sizes: Sequence[int], number: int, view: View) -> View:
    return view.segments(sizes, number)


def _whole(view: View) -> View:
    return view
