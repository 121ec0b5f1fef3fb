"""What the passes need to know about a graph node, whichever tracer made it."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mhc_compile.kernels.private_torch import packet_name
from mhc_compile.passes.capture.unrecorded import FUNCTION, KERNEL


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ADDS = _names("add sub addcmul")
FACTORS = _names("mul div truediv")
CASTS = _names("to to_copy float double half bfloat16 type type_as contiguous clone alias identity")
RESHAPES = _names("view reshape view_as reshape_as unsafe_view flatten unflatten squeeze unsqueeze")
PERMUTES = _names("permute transpose t T mT movedim swapaxes")
DROPOUTS = _names("dropout native_dropout alpha_dropout")
RANDOM = DROPOUTS | _names("dropout1d dropout2d feature_dropout bernoulli rand_like randn_like")
POINTWISE = (
    ADDS | FACTORS | CASTS | _names("rsub neg pow square sqrt rsqrt clamp clamp_min clamp_max clip tanh relu gelu silu")
) | _names("sigmoid nan_to_num")
NORMS = _names("layer_norm native_layer_norm rms_norm layernorm rmsnorm")
REDUCTIONS = _names("mean sum var std")
CONVOLUTIONS = _names("conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d")
ATTENTION = _names(
    "scaled_dot_product_attention multi_head_attention_forward multiheadattention flex_attention softmax"
)
MATMULS = (
    CONVOLUTIONS
    | (ATTENTION - {"softmax"})
    | _names("linear matmul mm bmm addmm baddbmm einsum tensordot bilinear grouped_mm scaled_mm lstm gru")
)
_SHAPE_ONLY = re.compile(r"(empty|zeros|ones|full|rand|randn)_like|new_\w+|assert_\w+|sym_\w+")
_SECOND_IS_SHAPE_ONLY = _names("view_as reshape_as expand_as type_as to")
_REFLECTED = _names("radd iadd rmul imul isub itruediv rmatmul")


@dataclass
class Facts:
    name: str
    """The op, without namespace, overload or in-place mark."""
    index: float
    """Its place in the order of execution."""
    inputs: list[Node]
    """The inputs whose values it reads, not just their shapes or dtypes."""
    scope: tuple[tuple[str, int], ...]
    """The module calls around it, outermost first, as (path, number of the call)."""
    where: tuple[str, int] | None
    """File and line."""
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    dense_rows: bool = True
    """Whether the last dimension has stride 1."""
    weight: str | None = None
    """The path of a parameter that it is or derives from, with no activation on the way."""
    matmul: bool = False
    learned: str | None = None
    """For a matmul, the path of its weight if it has one."""
    idle: bool = False
    """Whether it returned its input unchanged."""

    @property
    def floating(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def scalar(self) -> bool:
        return self.shape is None or all(size == 1 for size in self.shape)


def facts(node: Node) -> Facts:
    return node.meta["mhc"]


def op_name(target: Any) -> str:
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    if name == "__get__":
        name = target.__self__.__name__
    name = name.split(".")[0].strip("_")
    return name[1:] if name in _REFLECTED else name


def describe(
    node: Node, value: Any, name: str, index: float, scope: Any, where: Any, weight: str | None = None
) -> Facts:
    """Attaches facts to a node that gave `value`. Its inputs must have theirs."""
    inputs = [] if _SHAPE_ONLY.fullmatch(name) else node.all_input_nodes
    if name in _SECOND_IS_SHAPE_ONLY or name in RESHAPES:
        inputs = inputs[:1]
    found = Facts(name, index, inputs, scope, where, weight=weight)
    if isinstance(value, tuple | list) and value and isinstance(value[0], Tensor):
        value = value[0]
    if isinstance(value, Tensor) and not value.is_nested:
        found.shape = tuple(size if isinstance(size, int) else size.node.hint for size in value.shape)
        found.dtype, found.device = value.dtype, value.device
        found.dense_rows = value.layout != torch.strided or value.ndim == 0 or value.stride(-1) == 1
    node.meta["mhc"] = found
    if found.inputs or not weight:
        classify(node)
    return found


def classify(node: Node) -> None:
    """Sets, from its inputs, whether the node is a weight or a matmul."""
    found = facts(node)
    sources = [facts(source) for source in found.inputs if facts(source).shape is not None]
    weights, found.weight = [source for source in sources if source.weight], None
    if weights and all(source.weight or source.scalar or not source.floating for source in sources):
        # An embedding look-up makes activations; picking one expert's matrix does not.
        found.weight = None if found.name == "embedding" else weights[0].weight
    elif found.name in MATMULS or _is_foreign_matmul(node, weights):
        matrices = [source for source in weights if len(source.shape or ()) > 1]
        found.matmul, found.learned = True, matrices[0].weight if matrices else None


def _is_foreign_matmul(node: Node, weights: list[Facts]) -> bool:
    """A custom op that takes a weight matrix, such as a quantised linear layer."""
    namespace = getattr(node.target, "namespace", None) or packet_name(node.target)
    is_foreign = facts(node).name in (FUNCTION, KERNEL) or not namespace.startswith(("aten", "prims"))
    return is_foreign and any(len(weight.shape or ()) > 1 for weight in weights)


def readers(node: Node) -> list[Node]:
    """The users that read the node's values."""
    return [user for user in node.users if node in facts(user).inputs]
