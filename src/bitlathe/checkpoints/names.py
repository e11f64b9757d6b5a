"""The one name that Bitlathe gives each tensor, whichever of transformers' spellings a checkpoint has.

A text model is under `model`, a router is `mlp.gate`, and expert e is `mlp.experts.e.{gate,up,down}_proj`.
"""

import re
from collections.abc import Collection
from typing import Final

_TEXT_MODEL: Final = re.compile(r"(model\.)?language_model\.(model\.)?")
_OUTER: Final = ("lm_head.", "mtp.")  # The text model's heads, which lie outside it.
_RENAMES: Final = {
    rf"^{_TEXT_MODEL.pattern}lm_head\.": "lm_head.",
    rf"^{_TEXT_MODEL.pattern}": "model.",
    r"\.block_sparse_moe\.": ".mlp.",  # Mixtral and Granite.
    r"(\.layers\.\d+)\.(router|experts)\.": r"\1.mlp.\2.",  # Gemma 4.
    r"\.feed_forward\.(experts|gate)\.": r".mlp.\1.",  # LFM2.
    r"\.feed_forward\.expert_bias$": ".mlp.gate.e_score_correction_bias",
    r"\.mlp\.router\.(layer\.|proj\.)?": ".mlp.gate.",
    r"\.mlp\.input_linear\.": ".mlp.experts.gate_up_proj.",
    r"\.mlp\.output_linear\.": ".mlp.experts.down_proj.",
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
    # The parameters that hold all of a layer's experts are not modules, so their parts have suffixes.
    r"(\.experts\.(gate_up|down)_proj)$": r"\1.weight",
    r"(\.experts\.(gate_up|down)_proj)_(bias|activation_scale)$": r"\1.\3",
    r"(\.experts\.(gate_up|down)_proj)_(\w+)$": r"\1.weight_\3",
}


def canonical_names(names: Collection[str]) -> dict[str, str]:
    """The new name of each that belongs to the text model. Towers for images and sound are left out."""
    has_towers = any(map(_TEXT_MODEL.match, names))
    kept = (name for name in names if not has_towers or _TEXT_MODEL.match(name) or name.startswith(_OUTER))
    return {name: _canonical(name) for name in kept}


def loaded_name(stored: str) -> str:
    """The name that transformers gives a stored module once it has loaded it."""
    if _TEXT_MODEL.match(stored) and "lm_head" not in stored:
        return _TEXT_MODEL.sub("model.language_model.", stored, count=1)
    return _canonical(f"{stored}.")[:-1]


def _canonical(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
