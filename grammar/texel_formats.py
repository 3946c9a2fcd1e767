"""WebGPU's texture formats in which each channel is one number of 8, 16 or 32 bits."""

from __future__ import annotations

from grammar.frozen import frozen
from grammar.types import F32, I32, U32, Scalar


@frozen
class TexelFormat:
    """`channels` are in memory order. `encoding` is unorm, snorm, uint, sint or float."""

    name: str
    channels: str
    bits: int
    encoding: str

    @property
    def scalar(self) -> Scalar:
        """The type in which a kernel sees a channel."""
        return {"uint": U32, "sint": I32}.get(self.encoding, F32)

    @property
    def dtype(self) -> str:
        """The NumPy type in which a channel is stored. A u32 is an int32 of the same bits."""
        if (self.encoding, self.bits) == ("uint", 32):
            return "int32"
        return {"u": "uint", "s": "int", "f": "float"}[self.encoding[0]] + str(self.bits)

    @property
    def size(self) -> int:
        """The bytes of one texel."""
        return len(self.channels) * self.bits // 8

    @property
    def is_srgb(self) -> bool:
        return self.name.endswith("-srgb")


_ENCODINGS = {
    8: ("unorm", "snorm", "uint", "sint"),
    16: ("unorm", "snorm", "uint", "sint", "float"),
    32: ("uint", "sint", "float"),
}
TEXEL_FORMATS = {
    format_.name: format_
    for format_ in (
        *(
            TexelFormat(f"{channels}{bits}{encoding}", channels, bits, encoding)
            for channels in ("rgba", "rg", "r")
            for bits, encodings in _ENCODINGS.items()
            for encoding in encodings
        ),
        TexelFormat("rgba8unorm-srgb", "rgba", 8, "unorm"),
        TexelFormat("bgra8unorm", "bgra", 8, "unorm"),
        TexelFormat("bgra8unorm-srgb", "bgra", 8, "unorm"),
        TexelFormat("depth16unorm", "r", 16, "unorm"),
        TexelFormat("depth32float", "r", 32, "float"),
    )
}
PACKED_FORMATS = ("rgb10a2unorm", "rgb10a2uint", "rg11b10ufloat")
"""Those that a storage texture may have, but a tensor cannot."""
