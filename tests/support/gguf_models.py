"""A transformers model as a GGUF file, with the changes that llama.cpp's converter makes. The package names all."""

import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.support.families import ORIGINAL

ARCHITECTURES = {
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "granitemoeshared": "granitemoe",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
}
# From a config's key to the writer's method, without `add_`.
METHODS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "sliding_window": "sliding_window",
    **dict.fromkeys(("rms_norm_eps", "norm_eps"), "layer_norm_rms_eps"),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), "expert_used_count"),
    "moe_intermediate_size": "expert_feed_forward_length",
    **dict.fromkeys(
        ("shared_intermediate_size", "shared_expert_intermediate_size"), "expert_shared_feed_forward_length"
    ),
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers"), "leading_dense_block_count"),
    **{key: key for key in ("attn_logit_softcapping", "final_logit_softcapping", "kv_lora_rank", "q_lora_rank")},
    **{f"{part}_multiplier": f"{part}_scale" for part in ("attention", "embedding", "residual")},
    "logits_scaling": "logit_scale",
    **dict.fromkeys(("linear_conv_kernel_dim", "mamba_d_conv"), "ssm_conv_kernel"),
    **dict.fromkeys(("linear_key_head_dim", "mamba_d_state"), "ssm_state_size"),
    **dict.fromkeys(("linear_num_key_heads", "mamba_n_groups"), "ssm_group_count"),
    **dict.fromkeys(("linear_num_value_heads", "mamba_n_heads"), "ssm_time_step_rank"),
    "conv_L_cache": "shortconv_l_cache",
    "num_kv_shared_layers": "shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}


class Conversion:
    """`keys` go by the names of the writer's methods, and `tensors` are f32. A test may change both before `write`."""

    def __init__(self, model):
        self.config = config = model.config.to_dict()
        self.architecture = ARCHITECTURES.get(config["model_type"], config["model_type"].replace("_", ""))
        self.head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self.keys = {method: config[key] for key, method in METHODS.items() if config.get(key)}
        self.keys |= {"key_length": self.head_size, "value_length": self.head_size}
        self.tensors, state = {}, {name: tensor.numpy() for name, tensor in model.state_dict().items()}
        if config["tie_word_embeddings"]:
            del state["lm_head.weight"]
        self._add_rope()
        self._add_own_keys(state)
        number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
        for name, tensor in state.items():
            for part, values in self._changed(name, tensor):
                own = part if part.startswith("blk.") else names.get_name(part, (".weight", ".bias"))
                self.tensors[own or f"unmapped {part}"] = np.ascontiguousarray(values)

    def write(self, path, quantise=lambda name, tensor: (tensor, Type.F32)):
        writer = gguf.GGUFWriter(path, self.architecture)
        for method, value in self.keys.items():
            if "." in method:  # The package has no method for it.
                writer.add_key_value(f"{self.architecture}.{method}", value, gguf.GGUFValueType.get_type(value))
            else:
                getattr(writer, f"add_{method}")(value)
        for name, tensor in self.tensors.items():
            data, type = quantise(name, tensor)
            writer.add_tensor(name, data, raw_dtype=type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def _add_rope(self):
        rope, keys = self.config["rope_parameters"], self.keys
        if "full_attention" in rope:
            keys["rope_freq_base_swa"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
        kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1)
        keys |= {"rope_freq_base": rope["rope_theta"], "rope_dimension_count": int(self.head_size * share)}
        if kind in ("linear", "yarn"):
            keys |= {"rope_scaling_type": gguf.RopeScalingType(kind), "rope_scaling_factor": rope["factor"]}
        if kind == "longrope":
            ratio = self.config["max_position_embeddings"] / rope[ORIGINAL]
            keys["rope_scaling_attn_factors"] = float(np.sqrt(1 + np.log(ratio) / np.log(rope[ORIGINAL])))
            self.tensors = {f"rope_factors_{n}.weight": np.float32(rope[f"{n}_factor"]) for n in ("long", "short")}
        if kind == "proportional":
            pairs = np.arange(self._full_size() // 2)
            self.tensors = {"rope_freqs.weight": np.float32(np.where(pairs < share * len(pairs), 1, 1e30))}
        methods = {ORIGINAL: "rope_scaling_orig_ctx_len", "mscale_all_dim": "rope_scaling_yarn_log_mul"}
        methods |= {"llama_4_scaling_beta": "attn_temperature_scale", "truncate": "rope.scaling.yarn_truncate"}
        keys |= {method: rope[key] for key, method in methods.items() if key in rope}

    def _full_size(self):
        return max(each.get("head_dim", 0) for each in self.config["per_layer_config"].values())

    def _add_own_keys(self, state):
        config, keys, types = self.config, self.keys, self.config.get("layer_types") or []
        if "sliding_attention" in types:
            keys["sliding_window_pattern"] = [type == "sliding_attention" for type in types]
        if "no_rope_layers" in config:
            keys["attention.rope_pattern"] = [*map(bool, config["no_rope_layers"])]
        if "linear_value_head_dim" in config:
            keys["ssm_inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
            keys["attention.recurrent_layers"] = [type == "linear_attention" for type in types]
        if self.architecture in ("granitehybrid", "lfm2", "lfm2moe"):
            keys["head_count_kv"] = [keys["head_count_kv"] * ("attention" in t and "linear" not in t) for t in types]
        match self.architecture:
            case "gpt-oss":
                keys["expert_feed_forward_length"] = config["intermediate_size"]
            case "granitehybrid":
                keys["ssm_inner_size"] = config["mamba_expand"] * config["hidden_size"]
                keys["rope_scaling_finetuned"] = config["position_embedding_type"] == "rope"
            case "lfm2" | "lfm2moe":
                if "expert_count" in keys:
                    keys["expert_gating_func"] = gguf.ExpertGatingFuncType.SIGMOID
                    keys.pop("expert_shared_feed_forward_length", None)
                keys["feed_forward_length"] = len(state["model.layers.0.feed_forward.w1.weight"])
            case "deepseek2":
                rank, turned = config["kv_lora_rank"], config["qk_rope_head_dim"]
                keys |= {"head_count_kv": 1, "key_length": rank + turned, "value_length": rank}
                keys |= {"key_length_mla": config["qk_head_dim"], "value_length_mla": config["v_head_dim"]}
                keys |= {"expert_weights_scale": config["routed_scaling_factor"], "rope_dimension_count": turned}
                keys["expert_weights_norm"] = config["norm_topk_prob"]
                keys["rope_scaling_yarn_log_mul"] = keys.get("rope_scaling_yarn_log_mul", 0) / 10
            case "gemma4":
                own = {int(layer): sizes for layer, sizes in config["per_layer_config"].items()}
                for method in ("key_length", "value_length", "rope_dimension_count"):
                    keys |= {method: self._full_size(), f"{method}_swa": self.head_size}
                usual, layers = keys["head_count_kv"], range(len(types))
                keys["head_count_kv"] = [own.get(i, {}).get("num_key_value_heads", usual) for i in layers]
                keys["feed_forward_length"] = [len(state[f"model.layers.{i}.mlp.up_proj.weight"]) for i in layers]

    def _changed(self, name, x):
        config, architecture = self.config, self.architecture
        layer, _, inner = name.removeprefix("model.layers.").partition(".")
        block = f"blk.{layer}"
        if match := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", name):
            kind = "bias" if match[2] else "weight"
            x = x.swapaxes(1, 2) if architecture == "gpt-oss" and kind == "weight" else x
            if match[1] == "down" or architecture == "gemma4":
                return [(f"{block}.ffn_{match[1]}_exps.{kind}", x)]
            halves = (x[:, ::2], x[:, 1::2]) if architecture == "gpt-oss" else np.split(x, 2, axis=1)
            return zip((f"{block}.ffn_{part}_exps.{kind}" for part in ("gate", "up")), halves, strict=True)
        if inner.startswith("shared_mlp."):
            parts, suffix = ("gate", "up") if "input" in inner else ("down",), "_shexp" * ("expert_count" in self.keys)
            return zip((f"{block}.ffn_{part}{suffix}.weight" for part in parts), np.split(x, len(parts)), strict=True)
        if "kv_b_proj" in name:
            keys, values = np.split(x.reshape(self.keys["head_count"], -1, x.shape[1]), [config["qk_nope_head_dim"]], 1)
            return [(f"{block}.attn_k_b.weight", keys.swapaxes(1, 2)), (f"{block}.attn_v_b.weight", values)]
        if "in_proj_qkvz" in name:
            heads, size = config["linear_num_key_heads"], config["linear_key_head_dim"]
            x = x.reshape(heads, -1, x.shape[1])
            *qkv, z = (y.reshape(-1, x.shape[2]) for y in np.split(x, [size, 2 * size, x.shape[1] // 2 + size], 1))
            return [(f"{block}.attn_qkv.weight", np.vstack(qkv)), (f"{block}.attn_gate.weight", z)]
        if re.search("[qk]_proj", name) and architecture.startswith(("llama", "granite", "mistral", "smollm")):
            x = x.reshape(-1, 2, self.head_size // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        is_folded = architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
        x = x + 1 if is_folded and name.endswith("norm.weight") and "linear_attn" not in name else x
        x = -np.exp(x) if name.endswith("A_log") else x[:, 0] if x.ndim == 3 else x
        x = x[:, None] if inner in ("mamba.A_log", "mamba.D") else x
        if architecture.startswith("qwen35") and inner.startswith("linear_attn") and "norm" not in inner:
            x = self._dealt(x.T, inner).T if "out_proj" in inner else self._dealt(x, inner)
        for pattern, own in OWN_NAMES.items():
            if re.search(f"{pattern}$", inner):
                return [(f"{block}.{own}", x)]
        return [(name, x)]

    def _dealt(self, x, name):
        """The value heads, which are the last rows, with one of each key head's in turn."""
        keys, values = self.config["linear_num_key_heads"], self.config["linear_num_value_heads"]
        size = self.config["linear_value_head_dim"] if re.search("qkv|_z|conv|out", name) else 1
        heads = np.split(x[-values * size :], values)
        order = (key * (values // keys) + turn for turn in range(values // keys) for key in range(keys))
        return np.concatenate([x[: -values * size], *(heads[each] for each in order)])


# The tensors that the converter renames before it asks the package, or that transformers renames as it saves them.
OWN_NAMES = {
    r"(router|\.gate)\.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
    "(e_score_correction|expert)_bias": "exp_probs_b.bias",
}
