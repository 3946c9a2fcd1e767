"""Seeded damage to source text, token by token, and kernels of random expressions."""

import re

from grammar.check.builtins import BUILTIN_FUNCTIONS

PIECE = re.compile(
    r"\s+|\w[\w.]*(?<!\.)(?<=\d)|\w+|<<=?|>>=?|&&|\|\||\+\+|--|->|[-+*/%&|^<>=!]=|.", re.S
)

# Members of one family replace each other, so most mutants get past the parser.
FAMILIES = [
    family.split()
    for family in (
        "+ - * / % & | ^ << >> < > <= >= == != && ||",
        "= += -= *= /= %= &= |= ^= <<= >>=",
        """f32 i32 u32 f16 bool vec2f vec3u vec4f vec4i vec2h vec2 vec3 vec4 mat2x2f mat2x3 array
        atomic ptr atomic<u32> array<f32> array<u32,2> vec4<bool> ptr<function,f32>""",
        """0 1 2 -1 0u 1u 31u 32u 1i 0.0 1.5 2f 1h true false 0xffffffff 4294967295u 2147483648
        1e38 1e308 1e-50 0x1p-149f 65520.0 9223372036854775807 1000000 vec2(1,2) array(1,2.0)""",
        "let var const override alias",
        "storage uniform workgroup private function read read_write",
        "break continue return discard continuing loop if while switch default else",
        "x y z w xy xyz rgba xxxxx fract exp whole old_value",
        """abs min max clamp select dot cross length normalize mix pow exp log sqrt ldexp frexp modf
        sign round fma step smoothstep transpose determinant all any bitcast<u32> bitcast<vec2h>
        extractBits insertBits firstLeadingBit reverseBits pack4x8snorm unpack2x16float pack4xI8
        quantizeToF16 refract arrayLength atomicAdd atomicLoad subgroupAdd workgroupBarrier
        workgroupUniformLoad""",
        "group binding id align size builtin compute fragment workgroup_size must_use",
        "define undef if ifdef ifndef elif else endif include error pragma",
    )
]
OPERATORS, _, TYPES, NUMBERS, *_ = FAMILIES
FUNCTIONS = sorted(BUILTIN_FUNCTIONS)
ODD = [
    *'()[]{}<>,.;:@_&*!~-#$\\"?\n\r\t\0\ufeff\u2028\u0301é²٣😀',
    *("/*", "*/", "//", "{{", "}}", "{{X}}", "$X", "${X}", "##", "defined(", "0x", "1e", "007"),
    "\n#if ",
    "\n#define ",
    "\n#endif\n",
    "\\\n",
]


def mutate(text, rng, edits=1):
    pieces = PIECE.findall(text)
    for _ in range(edits):
        places = [index for index, piece in enumerate(pieces) if piece.strip()]
        if places:
            rng.choice(EDITS)(pieces, rng.choice(places), rng)
    return "".join(pieces)


def swap_in_family(pieces, at, rng):
    for index in [*range(at, len(pieces)), *range(at)]:
        families = [family for family in FAMILIES if pieces[index] in family]
        if families:
            pieces[index] = rng.choice(rng.choice(families))
            return


def swap_word(pieces, at, rng):
    words = [index for index, piece in enumerate(pieces) if piece[:1].isalnum()]
    if words:
        other = rng.choice([pieces[rng.choice(words)], rng.choice(rng.choice(FAMILIES))])
        pieces[rng.choice(words)] = other


def delete(pieces, at, rng):
    del pieces[at : at + rng.choice([1, 1, 2, 5])]


def insert_odd(pieces, at, rng):
    pieces.insert(at, rng.choice(ODD))


def repeat(pieces, at, rng):
    pieces[at:at] = ["".join(pieces[at : at + rng.randint(1, 6)]) * rng.choice([1, 1, 3, 40, 1500])]


def move_line(pieces, at, rng):
    lines = "".join(pieces).split("\n")
    line = lines.pop(rng.randrange(len(lines)))
    for _ in range(rng.randint(0, 2)):
        lines.insert(rng.randint(0, len(lines)), line)
    pieces[:] = PIECE.findall("\n".join(lines))


EDITS = [*[swap_in_family] * 4, *[swap_word] * 3, delete, insert_odd, repeat, move_line]


def random_kernel(rng):
    """One expression on few distinct leaves, so that its types often agree."""
    others = ["o", "n", "v", "&v", "bitcast<f32>(0x7f800000)", "mat2x2(1,2,3,1e30)", "S()"]
    leaves = [rng.choice(NUMBERS), rng.choice(NUMBERS + others * 2)][: rng.randint(1, 2)]
    if rng.random() < 0.4:
        shape = rng.choice(["vec2", "vec3", "vec4"])
        leaves = [f"{shape}({leaf})" for leaf in leaves] + leaves[: rng.randint(0, 1)]
    value = random_expression(rng, leaves, rng.randint(1, 3))
    statement = rng.choice(["let x = {};", "const x = {};", "v *= {};", "_ = array<u32, ({})>();"])
    return f"""enable f16; override o = 2.0; override n = 3u; struct S {{ x: f32 }}
        @compute @workgroup_size(1) fn main() {{ var v = vec2f(); {statement.format(value)} }}"""


def random_expression(rng, leaves, depth):
    if depth == 0:
        return rng.choice(leaves)
    parts = [random_expression(rng, leaves, rng.randrange(depth)) for _ in range(4)]
    arguments = ", ".join(parts[: rng.choice([1, 1, 1, 2, 2, 3, 3, 4])])
    return rng.choice(
        [
            *[f"{rng.choice(FUNCTIONS)}({arguments})"] * 4,
            *[f"({parts[0]} {rng.choice(OPERATORS)} {parts[1]})"] * 2,
            f"{rng.choice([*TYPES, 'S', 'bitcast<vec2h>', 'bitcast<f32>'])}({arguments})",
            f"({rng.choice('-!~*&')} {parts[0]})",
            f"({parts[0]})" + rng.choice([".x", ".yx", ".fract", f"[{parts[1]}]"]),
        ]
    )
