"""config.json's `quantization_config`: how a checkpoint's quantized matrices are laid out in its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from tokenloom_executor.weights.config import Config, ConfigError, Count, choose

FLOATS = ("F64", "F32", "F16", "BF16")


class Piece(NamedTuple):
    """One of the tensors that a matrix is stored as. The file's axes are [outputs, inputs] by default."""

    # `{name}` is the matrix's, as in `mlp.up_proj.weight`, and `{stem}` is that without its last part.
    names: tuple[str, ...]
    kinds: tuple[str, ...]
    transposed: bool = False
    # Neighbours along this axis share a word, from its lowest bits up, or each at its place in `slots`.
    packed: Literal["inputs", "outputs", None] = None
    slots: tuple[int, ...] = ()
    # The inputs' axis is cut in two, at this length.
    folded: int = 0


@dataclass(frozen=True)
class Packing:
    """A weight is scale * (code - zero). Without zeros, the codes' middle value is 0."""

    kind: Literal["int", "fp8", "mxfp4"]
    bits: int
    codes: Piece
    scales: Piece
    # The outputs and the inputs that share a scale, where 0 is all of them.
    block: tuple[int, int]
    zeros: Piece | None = None
    # GPTQ's first format stores each zero less 1.
    zeros_less: int = 0
    # Each input's group, where groups aren't runs of neighbours.
    groups: str = "{name}_g_idx"


_SCALES = Piece(("{name}_scale", "{name}_scale_inv"), (*FLOATS, "F8_E8M0"))
_FP8 = Packing("fp8", 8, Piece(("{name}",), ("F8_E4M3",)), _SCALES, (0, 0))
_EXPONENTS = Piece(("{name}_scales", "{name}_scale"), ("U8", "F8_E8M0"))
_MXFP4 = Packing(
    "mxfp4", 4, Piece(("{name}_blocks",), ("U8",), packed="inputs", folded=16), _EXPONENTS, (1, 32)
)
_GroupSize = Annotated[int, Field(ge=-1, le=2**24)]
_Block = Annotated[list[Count], Field(min_length=2, max_length=2)]
_AwqLayout = Literal["gemm", "GEMM"]


class _Fp8(Config):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: _Block | None = None

    def packings(self) -> list[Packing]:
        size = self.weight_block_size
        return [replace(_FP8, block=block) for block in ([(size[0], size[1])] if size else [(1, 0), (0, 0)])]


class _Awq(Config):
    bits: Literal[4] = 4
    group_size: _GroupSize = 128
    zero_point: Literal[True] = True
    # Writers name the layout under any of these keys.
    version: _AwqLayout = "gemm"
    format: _AwqLayout = "gemm"
    checkpoint_format: _AwqLayout = "gemm"
    # The kernels that the writer last ran. Those left out read other layouts.
    backend: Literal[
        "autoawq",
        "auto",
        "auto_trainable",
        "gemm",
        "gemm_triton",
        "machete",
        "marlin",
        "exllama_v1",
        "exllama_v2",
        "torch_awq",
        "torch_fused_awq",
    ] = "auto"

    def packings(self) -> list[Packing]:
        # The even outputs fill a word's lower half.
        codes = Piece(("{stem}.qweight",), ("I32",), True, "outputs", (0, 4, 1, 5, 2, 6, 3, 7))
        scales, zeros = Piece(("{stem}.scales",), FLOATS, True), codes._replace(names=("{stem}.qzeros",))
        return [Packing("int", 4, codes, scales, (1, max(self.group_size, 0)), zeros)]


class _Gptq(Config):
    unsupported = ("is_marlin_format", "rotation", "adapter")
    bits: Literal[4, 8]
    group_size: _GroupSize = 128
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] = "gptq"
    # Other settings for some layers, by pattern. A layer's tensors' shapes tell which it has.
    dynamic: dict[str, dict[str, Any]] = {}  # noqa: RUF012

    def packings(self) -> list[Packing]:
        codes, scales = (
            Piece(("{stem}.qweight",), ("I32",), True, "inputs"),
            Piece(("{stem}.scales",), FLOATS, True),
        )
        zeros, less = (
            Piece(("{stem}.qzeros",), ("I32",), True, "outputs"),
            (self.checkpoint_format or self.format) == "gptq",
        )
        own = self.model_dump(exclude={"dynamic"})
        others = [_Gptq.parse(own | each, "quantization_config.dynamic.") for each in self.dynamic.values()]
        return [
            Packing(
                "int", each.bits, codes, scales, (1, max(each.group_size, 0)), zeros, less, "{stem}.g_idx"
            )
            for each in (self, *others)
        ]


_CompressedFormat = Literal[
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized", "dense"
]


class _Weights(Config):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: _GroupSize | None = None
    block_structure: _Block | None = None

    def packing(self, format: str) -> Packing:
        rows, columns = self.block_structure or (1, max(self.group_size or 0, 0))
        block = (
            (0, 0) if self.strategy == "tensor" or not (self.strategy or self.group_size) else (rows, columns)
        )
        if format == "mxfp4-pack-quantized":
            return replace(_MXFP4, codes=Piece(("{name}_packed",), ("U8",), packed="inputs"))
        if self.type == "float":
            return replace(_FP8, block=block)
        bits, codes, zeros = 8, Piece(("{name}",), ("I8",)), Piece(("{name}_zero_point",), ("I8",))
        if format == "pack-quantized":
            bits, codes = self.num_bits, Piece(("{name}_packed",), ("I32",), packed="inputs")
            zeros = zeros._replace(kinds=("I32",), packed="outputs")
        return Packing("int", bits, codes, _SCALES, block, None if self.symmetric else zeros)


class _Group(Config):
    weights: _Weights | None = None
    format: _CompressedFormat | None = None


class _Sparsity(Config):
    format: Literal["dense"] = "dense"


class _CompressedTensors(Config):
    # Transforms rotate the activations.
    unsupported = ("transform_config",)
    format: Literal[_CompressedFormat, "mixed-precision"] = "dense"
    config_groups: dict[str, _Group] = {}  # noqa: RUF012
    sparsity_config: _Sparsity | None = None

    def packings(self) -> list[Packing]:
        groups = [(each.weights, each.format or self.format) for each in self.config_groups.values()]
        return [weights.packing(format) for weights, format in groups if weights and format != "dense"]


_PREFIX = "quantization_config."
_METHODS: dict[str, Callable[[Mapping[str, Any]], list[Packing]]] = {
    "fp8": lambda values: _Fp8.parse(values, _PREFIX).packings(),
    "fbgemm_fp8": lambda _: _Fp8().packings(),
    "mxfp4": lambda _: [_MXFP4],
    "compressed-tensors": lambda values: _CompressedTensors.parse(values, _PREFIX).packings(),
    "awq": lambda values: _Awq.parse(values, _PREFIX).packings(),
    "gptq": lambda values: _Gptq.parse(values, _PREFIX).packings(),
}


def packings_of(config: Mapping[str, Any]) -> list[Packing]:
    """Those that the checkpoint's matrices may have. Raises ConfigError."""
    text = config.get("text_config")
    values = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    if not values:
        return []
    if not isinstance(values, dict):
        raise ConfigError("quantization_config must be an object")
    return choose(_METHODS, f"{_PREFIX}quant_method", values.get("quant_method"))(values)
