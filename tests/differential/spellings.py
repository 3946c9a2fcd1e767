"""Known operations, each written plainly and in another way that means the same."""

import re
from dataclasses import dataclass, replace

from tests.differential.cases import Draft, block, ceil_div, counted


@dataclass(frozen=True)
class Operation:
    """y[i, j] = `result`, where `total` is `term` combined over k. I, J and K are the extents."""

    result: str
    term: str = ""
    combine: str = "@ + #"
    start: str = "0.0"


OPERATIONS = [
    Operation("total", "a[i * K + k] * b[k * J + j]"),
    Operation("max(total + c[j], 0.0)", "a[i * K + k] * b[j * K + k]"),
    Operation("total", "a[(i + k) * J + j] * b[k * J + j]"),
    Operation("total / f32(K)", "a[(i * J + j) * K + k]"),
    Operation("total", "a[(k * I + i) * J + j]", "max(@, #)", "-3.4028234e38"),
    Operation("total", "a[(i * 2u + k) * J + j]", "max(@, #)", "-3.4028234e38"),
    Operation("sqrt(total)", "pow(abs(a[i * K + k] - b[j * K + k]), 2.0)"),
    Operation("a[i * J + j] * inverseSqrt(total + 0.5)", "b[i * K + k] * b[i * K + k]"),
    Operation("a[i * J + j] * b[j] + c[i]"),
    Operation("a[i * J + j] / (1.0 + exp(-a[i * J + j]))"),
    Operation("a[j * I + i]"),
]
LOOPS = ["plain", "reversed", "tiled", "unrolled", "vectorised", "while", "helper", "shared"]
GRIDS = ["plain", "swapped", "flat", "rows", "strided"]
TEAM = 8


def respelled_kernel(rng):
    operation = rng.choice(OPERATIONS)
    extents = {name: rng.choice([2, 3, 5, 8, 12]) for name in "IJ"} | {
        "K": rng.choice([5, 8, 12, 19])
    }
    plain = _spelled(rng, operation, extents, "plain", "plain")
    other = _spelled(rng, operation, extents, rng.choice(LOOPS), rng.choice(GRIDS))
    text = re.sub(r"\b(i|j|k|total)\b", lambda name: f"softmax_{name[1][::-1]}", other.text)
    return replace(other, text=text, plain=plain)


def _spelled(rng, operation, extents, loop, grid):
    draft = Draft(rng)
    rows, columns, depth = extents.values()
    for name in sorted(set(re.findall(r"\b([abc])\[", operation.term + " " + operation.result))):
        draft.buffer(name, "f32", (2 * rows + depth) * columns * depth)
    draft.buffer("y", "f32", rows * columns, writable=True)
    store = f"y[i * J + j] = {operation.result};"
    if operation.term and loop == "shared":
        lines = ["let i = group.y; let j = group.x;", *_shared(draft, operation)]
        lines, launch = lines + block("if (t == 0u)", [store]), ([TEAM], [columns, rows])
    else:
        body = _total(draft, operation, loop) if operation.term else []
        lines, *launch = _grid(grid, [*body, store], rows, columns)
    sizes = {name: draft.size(extent) for name, extent in extents.items()}
    case = draft.case(lines, *launch, varies_launch=False)
    return replace(case, text=re.sub(r"\b[IJK]\b", lambda name: sizes[name[0]], case.text))


def _joined(operation, left, right):
    return operation.combine.replace("@", left).replace("#", right)


def _term_at(operation, k):
    return re.sub(r"\bk\b", f"({k})", operation.term)


def _total(draft, operation, loop):
    """Lines that leave the combination in `total`."""

    def step(k):
        return f"total = {_joined(operation, 'total', _term_at(operation, k))};"

    first, whole = f"var total = {operation.start};", "K / 4u * 4u"
    lanes = [f"k + {lane}u" for lane in range(4)]
    match loop:
        case "reversed":
            return [first, *block("for (var k = K; k > 0u; k--)", [step("k - 1u")])]
        case "tiled":
            tile = counted("k", "4u", [f"if (base + k < K) {{ {step('base + k')} }}"])
            return [first, *counted("base", "K", tile, step=" += 4u")]
        case "unrolled":
            fours = counted("k", whole, list(map(step, lanes)), step=" += 4u")
            return [first, *fours, *counted("k", "K", [step("k")], whole)]
        case "vectorised":
            vector = f"vec4({', '.join(_term_at(operation, k) for k in lanes)})"
            update = f"lanes = {_joined(operation, 'lanes', vector)};"
            halves = [_joined(operation, f"lanes.{a}", f"lanes.{b}") for a, b in ("xy", "zw")]
            return [
                f"var lanes = vec4f({operation.start});",
                *counted("k", whole, [update], step=" += 4u"),
                f"var total = {_joined(operation, *halves)};",
                *counted("k", "K", [step("k")], whole),
            ]
        case "while":
            turn = ["if (k == K) { break; }", step("k"), "continuing { k += 1u; }"]
            return [first, "var k = 0u;", *block("loop", turn)]
        case "helper":
            head = "fn add_term(into: ptr<function, f32>, i: u32, j: u32, k: u32)"
            update = f"*into = {_joined(operation, '*into', operation.term)};"
            draft.declarations["helper"] = "\n".join(block(head, [update]))
            return [first, *counted("k", "K", ["add_term(&total, i, j, k);"])]
    return [first, *counted("k", "K", [step("k")])]


def _shared(draft, operation):
    """A workgroup for each result: strided partial results, then a tree."""
    draft.declarations["tile"] = f"var<workgroup> tile: array<f32, {TEAM}>;"
    step = f"own = {_joined(operation, 'own', operation.term)};"
    level = f"if (t < d) {{ tile[t] = {_joined(operation, 'tile[t]', 'tile[t + d]')}; }}"
    return [
        f"var own = {operation.start};",
        *counted("k", "K", [step], "t", f" += {TEAM}u"),
        "tile[t] = own; workgroupBarrier();",
        *block(f"for (var d = {TEAM // 2}u; d > 0u; d /= 2u)", [level, "workgroupBarrier();"]),
        "let total = tile[0];",
    ]


def _grid(grid, body, rows, columns):
    """Lines that run `body` once for each i and j, with their workgroup size and dispatch."""
    split = "let i = flat / J; let j = flat % J;"
    match grid:
        case "swapped":
            lines = ["let i = global.y; let j = global.x;", *block("if (i < I && j < J)", body)]
            return lines, [4, 2], [ceil_div(columns, 4), ceil_div(rows, 2)]
        case "flat":
            lines = ["let flat = group.x * 16u + t;", "if (flat >= I * J) { return; }", split]
            return lines + body, [16], [ceil_div(rows * columns, 16)]
        case "rows":
            lines = ["let i = global.x;", "if (i >= I) { return; }", *counted("j", "J", body)]
            return lines, [4], [ceil_div(rows, 4)]
        case "strided":
            return counted("flat", "I * J", [split, *body], "global.x", " += 8u"), [4], [2]
    lines = ["let i = global.x; let j = global.y;", "if (i >= I || j >= J) { return; }", *body]
    return lines, [4, 4], [ceil_div(rows, 4), ceil_div(columns, 4)]
