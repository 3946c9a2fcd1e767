"""Random race-free kernels: each invocation writes cells of its own, or uses atomics."""

import math

from tests.differential.cases import Draft, block, ceil_div, counted
from tests.differential.expressions import WGSL_TYPES, Index, Row, Scope
from tests.differential.statements import KINDS, declaration, statements

EXTENTS = [1, 2, 3, 4, 5, 7, 8, 13]
COMBINATIONS = ["@ + #", "@ + #", "max(@, #)", "min(@, #)"]
ATOMICS = ["Add", "Add", "Add", "Sub", "Max", "Min", "And", "Or", "Xor"]


def expression_kernel(rng):
    """One deep expression."""
    scope, lines, *launch = _grid(Draft(rng))
    kind = rng.choice([*KINDS, "u32", "i32"])
    lines += _store(scope, scope.indices, kind, scope.expression(kind, rng.choice([2, 3])))
    return scope.draft.case(lines, *launch)


def statement_kernel(rng):
    """Loops and branches that update a few variables."""
    scope, lines, *launch = _grid(Draft(rng))
    ids = scope.indices
    if rng.random() < 0.1:
        scope.draft.params["live"] = rng.randint(0, 6)
        scope.draft.dynamic["live"] = 6
        line, scope = declaration(scope)
        lines += [line, *counted("j", "p.live", statements(scope.having([Index("j", 6)]), 0))]
    lines, scope = _computation(scope, lines, exits=["return"])
    return scope.draft.case(lines + _results(scope, ids), *launch)


def memory_kernel(rng):
    """Loops and branches that read and write each invocation's own row of a buffer."""
    scope, lines, *launch = _grid(Draft(rng), rank=rng.choice([1, 1, 2]))
    draft, kind, length = scope.draft, rng.choice(KINDS), rng.choice([1, 2, 3, 4, 5, 8, 12])
    owner = _flat(draft, scope.indices)
    draft.buffer("rows", WGSL_TYPES[kind], owner.extent * length, writable=True, is_read=True)
    scope = scope.having(arrays=[Row(kind, "rows", length, start=f"{owner.text} * {length}u + ")])
    if rng.random() < 0.4:
        lines.append(f"var carried = {WGSL_TYPES[kind]}(1);")
        scope = scope.having(values=[(kind, "carried")])
    lines += statements(scope, rng.choice([0, 1, 1, 2]), ["return"])
    return draft.case(lines + _results(scope, scope.indices), *launch)


def window_kernel(rng):
    """A convolution or a pool, with any padding, stride, dilation and layout."""
    draft = Draft(rng)
    scope, lines, *launch = _grid(draft, rank=rng.choice([2, 3, 3]))
    ids = list(scope.indices)
    rng.shuffle(ids)
    spatial, channels = ids[:-1], ids[-1:]
    taps, places, tests, setup = [], [], [], []
    border = rng.choice(["skip", "skip", "zero", "clamp"])
    for number, out in enumerate(spatial):
        width, stride, gap = rng.randint(1, 4), rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2])
        before = rng.randrange(width)
        length = max(
            1, (out.extent - 1) * stride + (width - 1) * gap + 1 - before - rng.randrange(3)
        )
        taps.append(Index(f"k{number}", width))
        at = f"at{number}"
        setup.append(f"let {at} = i32({out.text} * {stride}u + k{number} * {gap}u) - {before};")
        tests.append(f"{at} >= 0 && {at} < {length}")
        is_clamped = border == "clamp"
        places.append(
            Index(f"u32(clamp({at}, 0, {length - 1}))" if is_clamped else f"u32({at})", length)
        )
    depth = [Index("c", rng.choice([1, 2, 3]))] if rng.random() < 0.5 else []
    pixel = _flat(draft, rng.choice([places + (depth or channels), (depth or channels) + places]))
    value = f"{draft.buffer('a', 'f32', pixel.extent)}[{pixel.text}]"
    value = scope.filled(rng.choice(["@", "@", "@", "abs(@)", "(@ + <quarter>)"])).replace(
        "@", value
    )
    weight = _flat(draft, rng.sample(taps + depth + channels, len(taps + depth + channels)))
    weighted = f"@ + # * {draft.buffer('b', 'f32', weight.extent)}[{weight.text}]"
    step = rng.choice([weighted] * 4 + COMBINATIONS).replace("@", "total").replace("#", "value")
    inside = " && ".join(tests)
    body = [*setup, "var value = 0.0;"]
    body += [f"if (!({inside})) {{ continue; }}"] * (border == "skip")
    body += [f"if ({inside if border == 'zero' else 'true'}) {{ value = {value}; }}"]
    body += [f"total = {step};", "count += 1.0;"]
    for tap in rng.sample(taps + depth, len(taps + depth)):
        body = counted(tap.text, draft.size(tap.extent), body)
    lines += [scope.filled("var total = f32(<quarter>); var count = 0.0;"), *body]
    result = rng.choice(["total", "total / max(count, 1.0)", "max(total + <load>, 0.0)"])
    return draft.case(lines + _store(scope, scope.indices, "real", scope.filled(result)), *launch)


def workgroup_kernel(rng):
    """Values staged in workgroup memory, combined there between barriers, and read back."""
    draft, width, groups = Draft(rng), rng.choice([2, 4, 8, 8, 16, 32]), rng.choice([1, 2, 3])
    ids = (Index("group.x", groups), Index("t", width))
    scope, kind = Scope(draft, ids), rng.choice(["f32", "f32", "f32", "u32", "i32"])
    draft.declarations["tile"] = f"var<workgroup> tile: array<{kind}, {width}>;"
    combination = rng.choice(COMBINATIONS)

    def combined(left, right):
        return combination.replace("@", left).replace("#", right)

    length = rng.choice([1, width - 1, width, 2 * width + 1, 3 * width])
    part = Scope(draft, (ids[0], Index("j", length))).expression(kind, rng.randrange(2))
    partial = [f"own = {combined('own', part)};"]
    strided = counted("j", draft.size(length), partial, "t", f" += {width}u")
    lines = [f"var own = {kind}({rng.choice([0, 0, 1])});"]
    lines += rng.choice([strided, [f"own = {scope.expression(kind, 1)};"]])
    lines += ["tile[t] = own;", "workgroupBarrier();"]
    scope = scope.having(arrays=[Row(kind, "tile", width, is_own=False)])
    for _ in range(rng.choice([1, 1, 1, 2])):
        lines += _exchange(scope, width, kind, combined)
    if rng.random() < 0.4:
        lines += block(
            "if (t == 0u)", _store(scope, ids[:1], kind, f"tile[{rng.choice([0, 0, width - 1])}]")
        )
    elif rng.random() < 0.6:
        lines += _store(scope, ids, kind, f"tile[{rng.choice('t0')}] - {scope.expression(kind, 1)}")
    else:
        lines, scope = _computation(scope, lines)
        lines += _results(scope, ids)
    return draft.case(lines, [width], [groups])


def _exchange(scope, width, kind, combined):
    """A tree, a scan or a shuffle of the tile."""
    rng, barrier = scope.draft.rng, "workgroupBarrier();"
    gather = f"{{ tile[t] = {combined('tile[t]', 'tile[t + d]')}; }}"
    halving = f"for (var d = {max(width // rng.choice([2, 2, 2, 4]), 1)}u; d > 0u; d >>= 1u)"
    doubling = f"for (var d = 1u; d < {width}u; d *= 2u)"

    def exchanged(condition, value):
        read = f"var next = tile[t]; if ({condition}) {{ next = {value}; }}"
        return [read, barrier, "tile[t] = next;", barrier]

    serial = counted("d", f"{width}u", [f"tile[d] = {combined('tile[d - 1u]', 'tile[d]')};"], "1u")
    return rng.choice(
        [
            block(halving, [f"if (t < d) {gather}", barrier]),
            block(halving, [f"if (t < d) {gather}", barrier]),
            block(doubling, [f"if (t % (2u * d) == 0u) {gather}", barrier]),
            block(doubling, exchanged("t >= d", combined("next", "tile[t - d]"))),
            block(doubling, exchanged("true", combined("next", "tile[t ^ d]"))),
            block("", exchanged(scope.expression("bool", 0), scope.expression(kind, 1))),
            [*block("if (t == 0u)", serial), barrier],
        ]
    )


def _grid(draft, rank=None):
    """The scope of one invocation for each point of a grid, with its first lines and launch."""
    rng = draft.rng
    extents = [rng.choice(EXTENTS) for _ in range(rank or rng.choice([1, 1, 2, 2, 3]))]
    ids = tuple(Index(f"i{axis}", extent) for axis, extent in enumerate(extents))
    if rng.random() < 0.5:
        workgroup = [rng.choice([1, 2, 3, 4]) for _ in ids]
        lines = [
            f"let {each.text} = global.{axis};" for each, axis in zip(ids, "xyz", strict=False)
        ]
        outside = " || ".join(f"{each.text} >= {draft.size(each.extent)}" for each in ids)
        dispatch = list(map(ceil_div, extents, workgroup))
    else:
        workgroup, lines, stride = [rng.choice([1, 4, 7, 64])], [], 1
        for each in reversed(ids):
            lines.append(
                f"let {each.text} = global.x / {draft.size(stride)} % {draft.size(each.extent)};"
            )
            stride *= each.extent
        outside = f"global.x >= {draft.size(stride)}"
        dispatch = [ceil_div(stride, workgroup[0])]
    return Scope(draft, ids), [*lines, f"if ({outside}) {{ return; }}"], workgroup, dispatch


def _computation(scope, lines, exits=()):
    rng = scope.draft.rng
    for _ in range(rng.choice([1, 1, 2])):
        line, scope = declaration(scope)
        lines = [*lines, line]
    return lines + statements(scope, rng.choice([1, 1, 2]), exits), scope


def _results(scope, ids):
    lines = []
    for kind, name in scope.values:
        lines += _store(scope, ids, kind, name)
    for row in scope.arrays:
        if row.is_own and not row.start:
            store = _store(scope, (*ids, Index("lane", row.length)), row.kind, row.at("lane"))
            lines += counted("lane", f"{row.length}u", store)
    return lines


def _flat(draft, indices, gaps=(0,)):
    """A different number for each point."""
    at = indices[-1]
    for outer in reversed(indices[:-1]):
        stride = at.extent + draft.rng.choice(gaps)
        at = Index(f"({outer.text} * {draft.size(stride)} + {at.text})", outer.extent * stride)
    return at


def _store(scope, ids, kind, value):
    """Writes `value` to a new buffer, in a cell that only these `ids` have, or with an atomic."""
    draft, rng, scalar = scope.draft, scope.draft.rng, WGSL_TYPES[kind]
    name, style = draft.name("y"), rng.random()
    if scalar != "f32" and style < 0.2:
        at = scope.index()
        draft.buffer(
            name, scalar, at.extent, element=f"atomic<{scalar}>", writable=True, is_read=True
        )
        return [f"atomic{rng.choice(ATOMICS)}(&{name}[{at.text}], {value});"]
    at = _flat(draft, rng.sample(ids, len(ids)) if rng.random() < 0.3 else ids, (0,) * 9 + (1,))
    text, size = at.text, at.extent
    turn = next(step for step in (3, 5, 7, 11, 17) if math.gcd(step, size) == 1)
    moved = [
        Index(f"{text} + 3u", size + 3),
        Index(f"{size - 1}u - {text}", size),
        Index(f"({text} * {turn}u + 1u) % {size}u", size),
        Index(f"{text} * 2u + {scope.filled('u32(<bool>)')}", size * 2),
    ]
    at = rng.choice(moved) if rng.random() < 0.15 else at
    in_place = style > 0.85
    draft.buffer(name, scalar, at.extent, writable=True, is_read=in_place)
    line = f"{name}[{at.text}] {rng.choice(['+=', '-=', '*=']) if in_place else '='} {value};"
    return block(f"if {scope.expression('bool', 1)}", [line]) if rng.random() < 0.1 else [line]
