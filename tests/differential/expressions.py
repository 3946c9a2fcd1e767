"""Random expressions, whose value every correct implementation must agree on.

An `f32` is exact: a small multiple of 1/16, so it may be compared, rounded and converted. A `real`
has been through a division or a transcendental function, and only reaches continuous operations.
"""

import re
from dataclasses import dataclass, replace

WGSL_TYPES = {"f32": "f32", "real": "f32", "u32": "u32", "i32": "i32", "bool": "bool"}
BUFFERS = {"f32": ["a", "b"], "u32": ["u"], "i32": ["s"]}
LONGEST_INDEX = 4000
LITERALS = {
    "quarter": ["0.0", "1.0", "-1.0", "0.5", "2.0", "-0.25", "3.0", "6.0", "-1.5"],
    "small": ["1u", "2u", "3u", "4u", "5u", "7u", "8u", "16u"],
    "count": ["0u", "1u", "2u", "4u", "7u", "8u", "12u", "16u", "24u", "31u"],
    "word": ["1u", "3u", "15u", "255u", "0xff00u", "0xffffu", "0x0f0f0f0fu", "0x55555555u"]
    + ["0x7fffffffu", "0x80000000u", "0xfffffff0u", "0xffffffffu", "2654435761u"],
    "signed": ["1i", "2i", "3i", "-1i", "-2i", "-3i", "7i", "-8i", "127i", "65536i", "2147483647i"],
    "order": ["<", "<=", ">", ">=", "==", "!="],
    "ring": ["+", "-", "*"],
    "bit": ["&", "|", "^"],
    "shift": ["<<", ">>"],
    "divide": ["/", "%"],
    "extreme": ["min", "max"],
    "rounding": ["floor", "ceil", "round", "trunc", "fract", "abs", "sign", "saturate"],
    "bitcount": ["countOneBits", "countLeadingZeros", "countTrailingZeros", "reverseBits"]
    + ["firstLeadingBit", "firstTrailingBit"],
    "lane": list("xyzw"),
    "swizzle": ["xyzw", "wzyx", "xxzz", "yzwx"],
}
_INTEGER_FORMS = """(<T> <ring> <T>); (<T> + <T>); (<T> <ring> <K>); (<T> <bit> <T>)
    (<T> <shift> <count>); (<T> <shift> (<u32> & 31u)); (<T> <shift> <u32>); (~<T>)
    (<T> <bit> <K>); (<T> <divide> <K>); (<T> <divide> <T>); <extreme>(<T>, <T>)
    select(<T>, <T>, <bool>); select(<K>, <T>, <bool>); <bitcount>(<T>); T(<bool>); T(<f32>)
    extractBits(<T>, <small>, <small>); extractBits(<T>, <u32> % 40u, <u32> % 40u)
    <extreme>(<T>, <K>); insertBits(<T>, <T>, <small>, <small>)
    dot(vec2(<T>, <T>), vec2(<T>, <K>))"""
FORMS = {
    "u32": _INTEGER_FORMS.replace("<K>", "<word>").replace("<T>", "<u32>").replace("T(", "u32(")
    + """; u32(<i32>); bitcast<u32>(<i32>); (<u32> <divide> <small>); (<u32> <ring> <small>)
    clamp(<u32>, 2u, 200u); unpack4xU8(<u32>).<lane>; dot4U8Packed(<u32>, <u32>)
    pack4xU8(vec4(<u32>, <u32>, 7u, <u32>)); pack4xI8Clamp(vec4(<i32>, -300i, <i32>, <i32>))
    pack4xU8Clamp(vec4(<u32>, 1u, <u32>, 300u)); pack2x16float(vec2(<load>, <load>))
    pack4x8unorm(vec4(<load>, 1.0, <load>, 0.0) * 0.75); bitcast<u32>(<load>)""",
    "i32": _INTEGER_FORMS.replace("<K>", "<signed>").replace("<T>", "<i32>").replace("T(", "i32(")
    + """; i32(<u32>); bitcast<i32>(<u32>); (-<i32>); abs(<i32>); sign(<i32>)
    clamp(<i32>, -8i, 7i); (i32(<index>) - <signed>); unpack4xI8(<u32>).<lane>
    dot4I8Packed(<u32>, <u32>); (i32(<u32> << 24u) >> 24u)""",
    "f32": """(<f32> + <f32>); (<f32> - <f32>); (<f32> + <quarter>); (<load> * <load>); (-<f32>)
    (<load> * <quarter>); <extreme>(<f32>, <f32>); <extreme>(<f32>, <quarter>); <rounding>(<f32>)
    clamp(<f32>, -1.0, 1.0); clamp(<f32>, 0.0, 6.0); select(<f32>, <f32>, <bool>); f32(<bool>)
    select(<quarter>, <f32>, <bool>); step(<f32>, <f32>); fma(<load>, <load>, <f32>)
    f32(<u32> & 15u); f32(<i32> % 9i); f32(<index>); f32(<i32> >> 28u); (<f32> % 2.0)
    dot(<vector>, <vector>); <vector>.<lane>; <vector>[<u32> % 4u]; quantizeToF16(<load>)
    unpack2x16float(<u32> & 0xc700c700u | 0x40004000u).y; ldexp(<load>, <i32> & 3i)""",
    "real": """(<real> + <real>); (<real> - <real>); (<real> * <load>); (<real> * 0.3); abs(<real>)
    (<real> / (abs(<real>) + 1.0)); (<real> / 3.0); <extreme>(<real>, <real>); max(<real>, 0.0)
    exp(min(<real>, 2.0)); exp2(-abs(<real>)); log(abs(<real>) + 0.5); log2(abs(<f32>) + 1.0)
    sqrt(abs(<f32>)); inverseSqrt(abs(<real>) + 0.5); tanh(clamp(<real>, -5.0, 5.0)); sin(<load>)
    cos(<load>); (1.0 / (1.0 + exp(-<load>))); pow(abs(<load>) + 0.5, <quarter>); sinh(<load>)
    mix(<real>, <real>, 0.25); smoothstep(-1.0, 2.0, <real>); select(<real>, <real>, <bool>)
    length(<vector>); unpack4x8snorm(<u32>).<lane>; unpack2x16unorm(<u32>).x; atan(<real>)
    (f32(<u32>) / 4294967296.0); (f32(<i32>) / 2147483648.0); <f32>; <f32>""",
    "bool": """(<f32> <order> <f32>); (<f32> <order> <quarter>); (<u32> <order> <u32>); (!<bool>)
    (<i32> <order> <i32>); (<u32> <order> <word>); (<i32> <order> <signed>); (<bool> && <bool>)
    (<index> <order> <small>); (<index> <order> <index>); (<index> % <small> == 0u); bool(<u32>)
    (<bool> || <bool>); (<bool> != <bool>); any(<vector> <order> <vector>)
    all(<vector> <order> vec4(<quarter>))""",
}
_SIMPLE_CONDITIONS = ["(<load> <order> <quarter>)", "(<index> <order> <small>)"]
_SIMPLE_CONDITIONS += ["(<index> <order> <index>)", "(<load> <order> <load>)"]


@dataclass(frozen=True)
class Index:
    """A u32 in [0, extent)."""

    text: str
    extent: int


@dataclass(frozen=True)
class Row:
    """`length` cells of an array, from `start` on. Only this invocation touches its own."""

    kind: str
    name: str
    length: int
    is_own: bool = True
    start: str = ""

    def at(self, index):
        return f"{self.name}[{self.start}{index}]"


@dataclass(frozen=True)
class Scope:
    """`values` are the (kind, name) of the invocation's variables, and `arrays` are Rows."""

    draft: object
    indices: tuple
    values: tuple = ()
    arrays: tuple = ()

    def having(self, indices=(), values=(), arrays=()):
        return Scope(
            self.draft,
            (*self.indices, *indices),
            (*self.values, *values),
            (*self.arrays, *arrays),
        )

    def without_variables(self):
        return replace(self, values=(), arrays=[row for row in self.arrays if not row.is_own])

    def expression(self, kind, depth=2):
        rng = self.draft.rng
        if depth <= 0 or rng.random() < 0.15:
            return self._leaf(kind)
        form = rng.choice(re.split(r"\s*[;\n]\s*", FORMS[kind]))
        return self.filled(form, depth - 1)

    def filled(self, form, depth=0):
        """`form` with something random for each `<kind>`."""
        return re.sub(r"(?<!bitcast)<(\w+)>", lambda hole: self._part(hole[1], depth), form)

    def _part(self, kind, depth):
        if kind in LITERALS:
            return self.draft.rng.choice(LITERALS[kind])
        if kind in FORMS:
            return self.expression(kind, depth)
        if kind == "index":
            return self.index().text
        return self.load("f32") if kind == "load" else self._vector()

    def _leaf(self, kind):
        rng = self.draft.rng
        if kind == "bool":
            return self.filled(rng.choice(_SIMPLE_CONDITIONS))
        names = [text for each, text in self.values if each == kind]
        arrays = [array for array in self.arrays if array.kind == kind]
        if arrays and rng.random() < 0.5:
            return self.cell(rng.choice(arrays))
        if names and rng.random() < 0.6:
            return rng.choice(names)
        if kind == "real":
            return self._leaf("f32")
        if kind != "f32" and rng.random() < 0.3:
            return f"{kind}({self.index().text})"
        return self.load(kind)

    def _vector(self):
        if self.draft.rng.random() < 0.3:
            return self.filled("vec4(<load>, <quarter>, vec2(<load>))")
        at = self.index()
        name = self.draft.buffer("v", "f32", 4 * at.extent, element="vec4f")
        return self.filled(f"{name}[{at.text}].<swizzle>")

    def load(self, kind, at=None):
        rng, draft = self.draft.rng, self.draft
        at, name = at or self.index(), rng.choice(BUFFERS[kind])
        if kind == "f32" and rng.random() < 0.04:
            return f"f32({draft.buffer('h', 'f16', at.extent + at.extent % 2)}[{at.text}])"
        if rng.random() > 0.12:
            return f"{draft.buffer(name, kind, at.extent)}[{at.text}]"
        length = max(1, at.extent - rng.randrange(4))
        draft.buffer(name, kind, length)
        draft.declarations[f"padded_{name}"] = (
            f"fn padded_{name}(at: i32, end: u32) -> {kind} "
            f"{{ if (at < 0 || at >= i32(end)) {{ return {kind}(0); }} return {name}[at]; }}"
        )
        return f"padded_{name}(i32({at.text}) - {rng.randrange(3)}, {draft.size(length)})"

    def index(self):
        """Mostly affine in the ids and loop counters, now and then bent or taken from data."""
        rng = self.draft.rng
        count = min(len(self.indices), rng.choice([1, 1, 2, 2, 3]))
        chosen = [self.indices[-1]] if rng.random() < 0.6 else []
        chosen += rng.sample([each for each in self.indices if each not in chosen], count - 1)
        rng.shuffle(chosen := chosen or [rng.choice(self.indices)])
        at = self._bent(chosen[0])
        for outer in map(self._bent, chosen[1:]):
            stride = rng.choice([at.extent, at.extent, at.extent, at.extent + 1, 1, 2])
            extent = (outer.extent - 1) * stride + at.extent
            if extent < LONGEST_INDEX:
                at = Index(f"({outer.text} * {self.draft.size(stride)} + {at.text})", extent)
        return self._bent(at)

    def cell(self, row):
        rng, last = self.draft.rng, row.length - 1
        at = rng.choice(
            [self.index(), self._bent(self.indices[-1]), Index(f"{rng.randint(0, last)}u", 1)]
        )
        wrapped = [f"({at.text} % {row.length}u)", f"min({at.text}, {last}u)"]
        return row.at(at.text if at.extent <= row.length else rng.choice(wrapped))

    def _bent(self, at):
        rng = self.draft.rng
        if rng.random() < 0.8:
            return at
        text, last, k = at.text, at.extent - 1, rng.choice([1, 2, 2, 3, 4, 5])
        if rng.random() < 0.15:
            word = f"{self.draft.buffer('u', 'u32', at.extent)}[{text}]"
            return Index(rng.choice([f"({word} % {k + 1}u)", f"min({word}, {k}u)"]), k + 1)
        return rng.choice(
            [
                Index(f"({text} + {k}u)", at.extent + k),
                Index(f"({text} * {k}u)", last * k + 1),
                Index(f"({text} / {self.draft.size(k)})", last // k + 1),
                Index(f"({text} % {self.draft.size(k)})", k),
                Index(f"({last}u - {text})", at.extent),
                Index(f"(({text} + {k}u) % {at.extent}u)", at.extent),
                Index(f"min({text} + {k}u, {last}u)", at.extent),
                Index(f"u32(clamp(i32({text}) - {k}, 0, {last}))", at.extent),
                Index(f"u32(abs(i32({text}) - {k}))", max(k, last - k) + 1),
                Index(f"({text} ^ 1u)", (last | 1) + 1),
                Index(f"({text} >> 1u)", last // 2 + 1),
            ]
        )
