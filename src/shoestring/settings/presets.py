"""Model shapes by name."""

from dataclasses import dataclass

from shoestring.errors import InputError


@dataclass(frozen=True)
class Shape:
    """The sizes of a model. Its counts are those of a Llama: RMSNorm, rotary positions, SwiGLU."""

    width: int
    layers: int
    heads: int
    kv_heads: int
    ff: int
    vocab: int
    tied: bool
    head_dim: int | None = None  # if the heads do not simply split the width

    def __post_init__(self) -> None:
        if self.head_dim is None and self.width % (2 * self.heads):
            raise InputError(
                f"--width {self.width} cannot be split into {self.heads} heads of an even size.\n"
                f"Make --width a multiple of {2 * self.heads}, or change --heads."
            )
        if self.heads % self.kv_heads:
            raise InputError(
                f"{self.heads} heads cannot share {self.kv_heads} key-value heads evenly.\n"
                f"Make --kv-heads a divisor of {self.heads}."
            )

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def block_matrices(self) -> list[tuple[int, int]]:
        """The sides of Q, K, V, O and the MLP's three."""
        query = (self.heads * self.head_size, self.width)
        key = (self.kv_heads * self.head_size, self.width)
        mlp = (self.width, self.ff)
        return [query, key, key, query, mlp, mlp, mlp]

    @property
    def params(self) -> int:
        block = sum(rows * columns for rows, columns in self.block_matrices) + 2 * self.width
        return self.layers * block + (1 if self.tied else 2) * self.vocab * self.width + self.width

    def flops_per_token(self, seq: int) -> int:
        """For a whole training step."""
        block = sum(rows * columns for rows, columns in self.block_matrices)
        return 6 * (self.layers * block + self.vocab * self.width) + 12 * self.layers * self.width * seq


@dataclass(frozen=True)
class Preset:
    shape: Shape
    batch: int
    seq: int
    is_encoder: bool = False


def _encoder(shape: Shape, *, batch: int, seq: int) -> Preset:
    return Preset(shape, batch, seq, is_encoder=True)


PRESETS = {
    "500k": Preset(Shape(128, 2, 4, 4, 384, 1024, tied=True), batch=16, seq=64),
    "1m": Preset(Shape(128, 4, 4, 4, 384, 1024, tied=True), batch=16, seq=128),
    "3m": Preset(Shape(128, 4, 2, 2, 384, 8192, tied=False), batch=16, seq=128),
    "6m": Preset(Shape(256, 6, 4, 4, 768, 4096, tied=True), batch=16, seq=256),
    "30m": Preset(Shape(512, 8, 8, 8, 1536, 4096, tied=True), batch=32, seq=256),
    "135m": Preset(Shape(576, 30, 9, 3, 1536, 49152, tied=True), batch=16, seq=512),
    "500m": Preset(Shape(1280, 24, 20, 4, 3584, 32000, tied=False), batch=16, seq=512),
    "1b": Preset(Shape(2048, 22, 32, 4, 5632, 32000, tied=False), batch=16, seq=512),
    "7b": Preset(Shape(4096, 32, 32, 32, 11008, 32000, tied=False), batch=16, seq=512),
    "10b": Preset(Shape(4096, 45, 32, 8, 14336, 32000, tied=False), batch=16, seq=512),
    "encoder-small": _encoder(Shape(512, 4, 8, 8, 2048, 8192, tied=True), batch=32, seq=128),
    "encoder-base": _encoder(Shape(768, 12, 12, 12, 3072, 32000, tied=True), batch=16, seq=512),
    "encoder-large": _encoder(Shape(1024, 24, 16, 16, 4096, 32000, tied=True), batch=16, seq=512),
    "encoder-1b": _encoder(Shape(1536, 34, 24, 24, 6144, 32000, tied=True), batch=16, seq=512),
}

_SMALL_DATA = 4_000_000  # bytes
_WORTH_MORE_BLOCKS = 2e12  # flops; an estimate, as 500k has beaten 1m at about half of this
_WORTH_A_VOCABULARY = 1e13  # flops, from which 3m has beaten 1m; they have the same blocks
_TOKENS_PER_PARAMETER = 8  # the presets are five times apart, and at equal cost about 20 is best
_BYTES_PER_PARAMETER = 7  # which four epochs turn into those 8 tokens


def preset_for(data_bytes: int, flops: float | None = None) -> str:
    """The largest that this much data and this many operations train well. Without `flops`, at most 6m."""
    if flops is None:
        return "6m" if data_bytes >= _SMALL_DATA else "1m"
    if flops < _WORTH_MORE_BLOCKS:
        return "500k"
    chosen = "3m" if data_bytes >= _SMALL_DATA and flops >= _WORTH_A_VOCABULARY else "1m"
    for name in ("6m", "30m", "135m", "500m", "1b", "7b"):
        preset = PRESETS[name]
        shape = preset.shape
        least_bytes = _SMALL_DATA if name == "6m" else _BYTES_PER_PARAMETER * shape.params
        least_flops = _TOKENS_PER_PARAMETER * shape.params * shape.flops_per_token(preset.seq)
        if data_bytes >= least_bytes and flops >= least_flops:
            chosen = name
    return chosen
