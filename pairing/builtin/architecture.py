"""The shape of a Llama-family decoder: the presets, and Hugging Face's `config.json` in and out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from pairing.errors import UsageError


class Weight(NamedTuple):
    shape: tuple[int, ...]
    split: int | None
    """The dimension that tensor parallelism divides; None where every rank has the whole."""
    hugging_face_name: str


class RopeScaling(NamedTuple):
    """Llama 3's: it slows the rotations whose wavelength is long against the context that the model first had."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


@dataclass(frozen=True)
class Architecture:
    num_layers: int
    width: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_width: int
    vocab_size: int = 256
    tied: bool = False
    norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    source: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The config that this came from, so that a saved model keeps its other settings."""

    def digest(self) -> str:
        """Traces store it, so the text is a format: a later field counts only where a model uses it."""
        names = [*_ALWAYS_DIGESTED, *(name for name in _DIGESTED_IF_SET if getattr(self, name))]
        text = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return xxh3_64_hexdigest(f"Architecture({text})".encode())

    def weights(self) -> dict[str, Weight]:
        """Every parameter of the whole model, by name, in the order of the probes."""
        width, mlp = self.width, self.mlp_width
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        block = {
            "attention_norm.weight": Weight((width,), None, "input_layernorm.weight"),
            "attention.query.weight": Weight((queries, width), 0, "self_attn.q_proj.weight"),
            "attention.key.weight": Weight((keys, width), 0, "self_attn.k_proj.weight"),
            "attention.value.weight": Weight((keys, width), 0, "self_attn.v_proj.weight"),
            "attention.output.weight": Weight((width, queries), 1, "self_attn.o_proj.weight"),
            "mlp_norm.weight": Weight((width,), None, "post_attention_layernorm.weight"),
            "mlp.gate.weight": Weight((mlp, width), 0, "mlp.gate_proj.weight"),
            "mlp.up.weight": Weight((mlp, width), 0, "mlp.up_proj.weight"),
            "mlp.down.weight": Weight((width, mlp), 1, "mlp.down_proj.weight"),
        }
        if self.qkv_bias:
            block["attention.query.bias"] = Weight((queries,), 0, "self_attn.q_proj.bias")
            block["attention.key.bias"] = Weight((keys,), 0, "self_attn.k_proj.bias")
            block["attention.value.bias"] = Weight((keys,), 0, "self_attn.v_proj.bias")
        if self.qk_norm:
            block["attention.query_norm.weight"] = Weight((self.head_dim,), None, "self_attn.q_norm.weight")
            block["attention.key_norm.weight"] = Weight((self.head_dim,), None, "self_attn.k_norm.weight")
        weights = {"embed.weight": Weight((self.vocab_size, width), 0, "model.embed_tokens.weight")}
        for layer in range(self.num_layers):
            for name, (shape, split, theirs) in block.items():
                weights[f"layers.{layer}.{name}"] = Weight(shape, split, f"model.layers.{layer}.{theirs}")
        weights["norm.weight"] = Weight((width,), None, "model.norm.weight")
        if not self.tied:
            weights["head.weight"] = Weight((self.vocab_size, width), 0, "lm_head.weight")
        return weights

    def to_config(self) -> dict[str, Any]:
        ours = {theirs: getattr(self, name) for name, theirs in _CONFIG_NAMES.items()}
        kept = {key: value for key, value in self.source.items() if key not in ("dtype", "torch_dtype")}
        return {"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | kept | ours


_MOST_LAYERS = 1024
_LARGEST_DIMENSION = 1 << 20
MAX_WIDE_LAYERS = 128
PRESETS = {
    "tiny": Architecture(num_layers=4, width=128, num_heads=4, num_kv_heads=4, head_dim=32, mlp_width=352),
    "small": Architecture(num_layers=4, width=512, num_heads=8, num_kv_heads=8, head_dim=64, mlp_width=1344),
} | {
    f"wide-{layers}": Architecture(layers, width=4096, num_heads=32, num_kv_heads=8, head_dim=128, mlp_width=14336)
    for layers in range(1, MAX_WIDE_LAYERS + 1)
}

_CONFIG_NAMES = {
    "num_layers": "num_hidden_layers",
    "width": "hidden_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "tied": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
_ALWAYS_DIGESTED = tuple(_CONFIG_NAMES)
_DIGESTED_IF_SET = "rope_scaling", "qkv_bias", "qk_norm"
_ANY_OTHER = "to pair any transformers model, see examples/any_model.py"

# A config may leave each of these out, or give it one of the values that the model implements.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "model_type": ("llama", "mistral", "qwen2", "qwen3"),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "sliding_window": (),
    "use_sliding_window": (False,),
    "rope_type": ("default", "llama3"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
}


def from_config(config: dict[str, Any], what: str) -> Architecture:
    """Reads a Hugging Face config, and refuses by name what the model would compute differently."""
    family = config.get("model_type")
    given = ({"sliding_window": 4096} if family == "mistral" else {}) | config  # That is a Mistral's default.
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"  # As transformers chooses.
    if not isinstance(rotary := config.get(name) or {}, dict):
        raise UsageError(f"{what}: config.json needs an object for {name}")
    given |= ({"rope_type": rotary["type"]} if "type" in rotary else {}) | rotary
    if family in ("qwen2", "qwen3"):  # They name a window, and have none unless they use it.
        given["sliding_window"] = None
    given = {name: value for name, value in given.items() if value is not None}
    for name, values in _IMPLEMENTED.items():
        if name in given and given[name] not in values:
            raise UsageError(f"{what}: {name} = {given[name]!r} is not implemented by the built-in model; {_ANY_OTHER}")

    def size(name: str, default: int | None = None) -> int:
        value = given.get(name, default)
        if not isinstance(value, int) or value < 1:
            raise UsageError(f"{what}: config.json needs a positive whole number for {name}")
        if value > (limit := _MOST_LAYERS if name == "num_hidden_layers" else _LARGEST_DIMENSION):
            raise UsageError(f"{what}: {name} in config.json is over the limit of {limit:,}")
        return value

    def number(name: str, default: Any = None) -> float:
        try:
            return float(given.get(name, default))
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"{what}: config.json needs a number for {name}") from error

    width, num_heads = size("hidden_size"), size("num_attention_heads")
    num_kv_heads = size("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise UsageError(f"{what}: num_key_value_heads must divide num_attention_heads")
    scaling = RopeScaling(*map(number, RopeScaling._fields)) if given.get("rope_type") == "llama3" else None
    if scaling and not (all(each > 0 for each in scaling) and scaling.low_freq_factor < scaling.high_freq_factor):
        raise UsageError(
            f"{what}: the rotary scaling needs positive numbers, and high_freq_factor over low_freq_factor"
        )
    return Architecture(
        num_layers=size("num_hidden_layers"),
        width=width,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=size("head_dim", 128 if family == "qwen3" else width // num_heads),
        mlp_width=size("intermediate_size"),
        vocab_size=size("vocab_size"),
        tied=bool(given.get("tie_word_embeddings", False)),
        norm_eps=number("rms_norm_eps", 1e-6),
        rope_theta=number("rope_theta", 10_000.0),
        rope_scaling=scaling,
        qkv_bias=family == "qwen2",
        qk_norm=family == "qwen3",
        source=config,
    )
