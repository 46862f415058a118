"""Tiny checkpoints with seeded random weights, one in each published layout.

Codes and scales are drawn directly, so nothing here knows what they mean.
"""

import hashlib
import json
import re
import struct
from dataclasses import dataclass, field

import numpy as np

HIDDEN = 256
VOCABULARY = 512

_NETWORK = {
    "model_type": "deepseek_v3",
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    # Two and four ranks cut this inside FP8's blocks.
    "intermediate_size": 384,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.827,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}

_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def _yarn(factor, beta_fast):
    return {
        "type": "yarn",
        "factor": factor,
        "beta_fast": beta_fast,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    }


def _nvfp4(*ignore):
    numbers = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    return {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "config_groups": {"group_0": {"input_activations": numbers, "weights": numbers}},
        "ignore": [f"language_model.{pattern}" for pattern in ("lm_head", *ignore)],
    }


@dataclass(frozen=True)
class Layout:
    settings: dict
    quantization: dict | None = None
    quantized: str = "$^"  # Matches the modules that are not BF16.
    decoded: str = "kv_b_proj"  # And those that the server turns into BF16.
    wrapped: bool = False
    unused: list = field(default_factory=list)  # Tensors.
    skipped: str = ""  # What the log says of them.

    @property
    def network(self):
        return {**_NETWORK, **self.settings}

    @property
    def prefix(self):
        return "language_model." if self.wrapped else ""


_VISION = ["vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight"]

LAYOUTS = {
    "k2-instruct": Layout(
        {"model_type": "kimi_k2", "rms_norm_eps": 1e-6, "rope_scaling": _yarn(32.0, 1.0)},
        _FP8,
        "_proj",
        unused=[f"model.layers.{i}.self_attn.rotary_emb.inv_freq" for i in range(3)],
        skipped="3 unused tensors: 3 of inv_freq",
    ),
    "deepseek-v3": Layout(
        {
            "n_routed_experts": 16,
            "moe_intermediate_size": 128,
            "num_experts_per_tok": 4,
            "n_group": 4,
            "topk_group": 2,
            "num_nextn_predict_layers": 1,
            "rope_theta": 10000,
            "rope_scaling": _yarn(40.0, 32.0),
            "max_position_embeddings": 163840,
        },
        _FP8,
        "_proj",
        unused=[f"model.layers.3.{name}.weight" for name in ("eh_proj", "input_layernorm")],
        skipped="2 unused tensors: 2 of model.layers.3",
    ),
    "k2.5-nvfp4": Layout(
        {"rope_scaling": _yarn(64.0, 32.0), "max_position_embeddings": 262144},
        _nvfp4("model.layers.*.self_attn*"),
        r"mlp\..*_proj",
        wrapped=True,
        unused=_VISION,
        skipped="59 unused tensors: 57 of input_scale, 1 of mm_projector, 1 of vision_tower",
    ),
    "k2.7-nvfp4": Layout(
        {
            "rope_theta": None,
            "rope_parameters": {**_yarn(64.0, 32.0), "rope_type": "yarn", "rope_theta": 50000.0},
            "max_position_embeddings": 262144,
        },
        _nvfp4("model.layers.0*", "model.layers.*.self_attn*", "*.shared_experts*"),
        r"\.experts\.",
        wrapped=True,
        unused=[f"language_model.model.layers.0.self_attn.{x}_proj.{x}_scale" for x in "kv"],
        skipped="50 unused tensors: 48 of input_scale, 1 of k_scale, 1 of v_scale",
    ),
    "moonlight": Layout(
        {
            "num_attention_heads": 16,
            "q_lora_rank": None,
            "moe_intermediate_size": 384,
            "n_shared_experts": 2,
            "routed_scaling_factor": 2.446,
        }
    ),
    # The config says nothing of the matrices that were left in BF16.
    "partly-fp8": Layout(
        {"q_lora_rank": None}, _FP8, r"q_proj|o_proj|layers\.1\.mlp\..*_proj", decoded="q_proj"
    ),
}


class _Tensors(dict):
    """Each name's safetensors type and array."""

    def __init__(self, layout):
        super().__init__()
        self._layout = layout
        self._random = np.random.RandomState(1)  # NumPy promises never to change its values.

    def bf16(self, name, values):
        self[name] = ("BF16", (np.float32(values).view(np.uint32) >> 16).astype(np.uint16))

    def uniform(self, shape, radius, center=0.0):
        return np.float32(self._random.uniform(center - radius, center + radius, shape))

    def _bytes(self, shape, low, high):
        return self._random.randint(low, high, shape).astype(np.uint8)

    def _e4m3(self, shape):
        """Positive and finite: most are large, as in a real checkpoint, and some of any size."""
        small = self._random.random_sample(shape) < 0.2
        return np.where(small, self._bytes(shape, 0, 0x7F), self._bytes(shape, 0x68, 0x7F))

    def matrix(self, module, rows, cols, gain=1.0):
        deviation = gain / np.sqrt(cols)
        name = f"{module}.weight"
        if not re.search(self._layout.quantized, module):
            self.bf16(name, self.uniform((rows, cols), np.sqrt(3) * deviation))
        elif self._layout.quantization is _FP8:
            signs = self._bytes((rows, cols), 0, 2) << 7
            self[name] = ("F8_E4M3", self._e4m3((rows, cols)) | signs)
            blocks = (-(-rows // 128), -(-cols // 128))
            scale = deviation / 215
            self[f"{name}_scale_inv"] = ("F32", self.uniform(blocks, scale / 2, scale))
        else:
            self[name] = ("U8", self._bytes((rows, cols // 2), 0, 256))
            self[f"{name}_scale"] = ("F8_E4M3", self._e4m3((rows, cols // 16)))
            scale = deviation / 630
            shape = (1,) if "up_proj" in module else ()
            self[f"{name}_scale_2"] = ("F32", self.uniform(shape, scale / 2, scale))
            self[f"{module}.input_scale"] = ("F32", np.float32(0.01))

    def norm(self, module, size):
        self.bf16(f"{module}.weight", self.uniform(size, 0.3, 1))

    def mlp(self, module, width):
        self.matrix(f"{module}.gate_proj", width, HIDDEN)
        self.matrix(f"{module}.up_proj", width, HIDDEN)
        self.matrix(f"{module}.down_proj", HIDDEN, width, gain=0.5)

    def attention(self, module, heads, query_rank):
        if query_rank:
            self.matrix(f"{module}.q_a_proj", query_rank, HIDDEN)
            self.norm(f"{module}.q_a_layernorm", query_rank)
            self.matrix(f"{module}.q_b_proj", heads * 192, query_rank)
        else:
            self.matrix(f"{module}.q_proj", heads * 192, HIDDEN, gain=1.5)
        self.matrix(f"{module}.kv_a_proj_with_mqa", 576, HIDDEN)
        self.norm(f"{module}.kv_a_layernorm", 512)
        self.matrix(f"{module}.kv_b_proj", heads * 256, 512)
        self.matrix(f"{module}.o_proj", HIDDEN, heads * 128)

    def experts(self, module, config):
        count, width = config["n_routed_experts"], config["moe_intermediate_size"]
        self.matrix(f"{module}.gate", count, HIDDEN)
        self[f"{module}.gate.e_score_correction_bias"] = ("F32", self.uniform(count, 0.1))
        for expert in range(count):
            self.mlp(f"{module}.experts.{expert}", width)
        self.mlp(f"{module}.shared_experts", width * config["n_shared_experts"])


def make_tensors(layout):
    config, model = layout.network, f"{layout.prefix}model"
    tensors = _Tensors(layout)
    tensors.matrix(f"{model}.embed_tokens", VOCABULARY, HIDDEN, gain=np.sqrt(HIDDEN))
    for index in range(config["num_hidden_layers"]):
        layer = f"{model}.layers.{index}"
        tensors.norm(f"{layer}.input_layernorm", HIDDEN)
        heads, query_rank = config["num_attention_heads"], config["q_lora_rank"]
        tensors.attention(f"{layer}.self_attn", heads, query_rank)
        tensors.norm(f"{layer}.post_attention_layernorm", HIDDEN)
        if index < config["first_k_dense_replace"]:
            tensors.mlp(f"{layer}.mlp", config["intermediate_size"])
        else:
            tensors.experts(f"{layer}.mlp", config)
    tensors.norm(f"{model}.norm", HIDDEN)
    tensors.matrix(f"{layout.prefix}lm_head", VOCABULARY, HIDDEN, gain=3)
    for name in layout.unused:
        tensors.bf16(name, np.full(56, np.nan))
    return tensors


def write_checkpoint(layout, tensors, folder):
    """Returns a digest of what it wrote."""
    config = layout.network
    if layout.wrapped:
        config = {"model_type": "kimi_k25", "text_config": config}
    if layout.quantization:
        config["quantization_config"] = layout.quantization
    header, data = {}, bytearray()
    for name, (dtype, array) in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    files = {
        "config.json": json.dumps(config).encode(),
        "model.safetensors": struct.pack("<Q", len(text)) + text + data,
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return hashlib.sha256(b"".join(files.values())).hexdigest()[:16]


def make_prompt(length, seed):
    return np.random.RandomState(seed).randint(0, VOCABULARY, length).tolist()
