"""The operators that can be judged with no second device.

tests/operators/test_vetted.py shows that each repeats itself and stays within its float64 bound, in each data type.
"""

MATMULS = {"mm", "bmm", "addmm", "baddbmm"}
SOFTMAXES = {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
SUMS = {"sum", "mean", "linalg_vector_norm"}
VETTED = frozenset(
    {
        *MATMULS,
        *SOFTMAXES,
        *SUMS,
        *("add", "sub", "mul", "div", "neg", "addcmul", "addcdiv", "lerp", "sqrt", "rsqrt", "exp", "log"),
        *("tanh", "sigmoid", "silu", "gelu", "tanh_backward", "sigmoid_backward", "silu_backward", "gelu_backward"),
        *("native_layer_norm", "_scaled_dot_product_flash_attention_for_cpu", "_fused_adam", "_fused_adamw"),
    }
)
VETTED_TYPES = ("float32", "bfloat16", "float16")


def family_of(operator: str) -> str:
    """`aten.add.Tensor`, `aten.add.out` and `aten.add_.Tensor` are all `add`."""
    return operator.split(".")[1].removesuffix("_")


def is_vetted(operator: str, dtype: str) -> bool:
    return operator.startswith("aten.") and family_of(operator) in VETTED and dtype in VETTED_TYPES
