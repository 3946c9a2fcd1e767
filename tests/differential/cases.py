"""A generated kernel with its launch and data, and the draft that generators fill in."""

import shlex
from dataclasses import dataclass, field

import numpy as np

DTYPES = {"f32": np.float32, "f16": np.float16, "u32": np.uint32, "i32": np.int32}
EDGE_WORDS = [0, 1, 2, 31, 32, 255, 256, 2**16, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 2, 2**32 - 1]
IDS = """@builtin(global_invocation_id) global: vec3u, @builtin(local_invocation_index) t: u32,
        @builtin(workgroup_id) group: vec3u"""


@dataclass(frozen=True)
class Case:
    """`arrays` are every buffer before the run. `plain` is the case that this one re-spells."""

    text: str
    dispatch: tuple
    arrays: dict
    params: dict = field(default_factory=dict)
    dynamic: dict = field(default_factory=dict)
    shapes: dict = field(default_factory=dict)
    inout: tuple = ()
    constants: tuple = ()
    plain: "Case | None" = None

    def fixed_params(self):
        return {name: value for name, value in self.params.items() if name not in self.dynamic}

    def command(self, path):
        words = ["nxpu", "compile", str(path), "--dispatch", ",".join(map(str, self.dispatch))]
        for flag, values in (("--param", self.fixed_params()), ("--dynamic", self.dynamic)):
            words += [word for name in values for word in (flag, f"{name}={values[name]}")]
        for name, shape in self.shapes.items():
            words += ["--shape", f"{name}={','.join(map(str, shape))}"]
        words += [word for name in self.inout for word in ("--inout", name)]
        if self.constants:
            words += ["--weights", str(path.with_suffix(".npz"))]
        return shlex.join(words)


@dataclass
class Buffer:
    scalar: str
    element: str
    writable: bool
    length: int = 1  # in scalars
    is_read: bool = False


class Draft:
    """The declarations of a kernel. Each buffer grows to what the kernel is said to touch."""

    def __init__(self, rng):
        self.rng = rng
        self.buffers, self.params, self.dynamic, self.declarations = {}, {}, {}, {}
        self.uses_uniform = rng.random() < 0.5
        self._names = 0

    def name(self, stem):
        self._names += 1
        return f"{stem}_{self._names}"

    def buffer(self, name, scalar, length, *, element=None, writable=False, is_read=False):
        found = self.buffers.setdefault(name, Buffer(scalar, element or scalar, writable))
        found.length = max(found.length, length)
        found.is_read |= is_read or not writable
        return name

    def size(self, value):
        """A u32 that is known at compile time: a literal, or a field of the uniform."""
        if not self.uses_uniform:
            return f"{value}u"
        self.params[f"n{value}"] = value
        return f"p.n{value}"

    def text(self, lines, workgroup):
        head = ["enable f16;"]
        for slot, (name, buffer) in enumerate(self.buffers.items()):
            access = "read_write" if buffer.writable else "read"
            place = f"@group(0) @binding({slot}) var<storage, {access}>"
            head.append(f"{place} {name}: array<{buffer.element}>;")
        if self.params:
            head.append(f"struct P {{ {', '.join(f'{name}: u32' for name in self.params)} }}")
            head.append("@group(1) @binding(0) var<uniform> p: P;")
        head += self.declarations.values()
        head.append(f"@compute @workgroup_size({', '.join(map(str, workgroup))})")
        return "\n".join([*head, *block(f"fn main({IDS})", lines), ""])

    def case(self, lines, workgroup, dispatch, *, varies_launch=True):
        rng, buffers = self.rng, self.buffers
        numbers = np.random.default_rng(rng.getrandbits(32))

        def some(names, chance):
            return tuple(name for name in names if varies_launch and rng.random() < chance)

        inout = some((name for name in buffers if buffers[name].writable), 0.3)
        constants = some((name for name in buffers if not buffers[name].writable), 0.15)
        arrays = {
            name: _contents(numbers, buffer, buffer.is_read or name in inout)
            for name, buffer in buffers.items()
        }
        sized = constants + some(buffers, rng.choice([0, 1]))
        shapes = {name: arrays[name].shape for name in sized}
        text = self.text(lines, workgroup)
        dispatch = (*dispatch, 1, 1)[:3]
        return Case(text, dispatch, arrays, self.params, self.dynamic, shapes, inout, constants)


def _contents(numbers, buffer, is_drawn):
    """Floats are quarters: their sums and products are exact in any order, and ties are common."""
    count, dtype = buffer.length, DTYPES[buffer.scalar]
    if not is_drawn:
        return np.zeros(count, dtype)
    if buffer.scalar.startswith("f"):
        return (numbers.integers(-12, 13, count) / 4).astype(dtype)
    small = numbers.integers(-9 if buffer.scalar == "i32" else 0, 10, count)
    kinds = [small, small, numbers.choice(EDGE_WORDS, count), numbers.integers(2**32, size=count)]
    return np.choose(numbers.integers(len(kinds), size=count), kinds).astype(dtype)


def block(head, lines):
    return [f"{head} {{", *(f"  {line}" for line in lines), "}"]


def counted(name, end, lines, start="0u", step="++"):
    return block(f"for (var {name} = {start}; {name} < {end}; {name}{step})", lines)


def ceil_div(count, size):
    return -(-count // size)
