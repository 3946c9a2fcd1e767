"""Random statements that change only an invocation's own variables."""

from tests.differential.cases import block, counted
from tests.differential.expressions import WGSL_TYPES, Index, Row

KINDS = ["f32", "f32", "f32", "real", "real", "u32", "i32"]
_INTEGER_UPDATES = ["@ += #", "@ += #", "@ -= #", "@ *= #", "@ <bit>= #", "@ = <extreme>(@, #)"]
UPDATES = {
    "f32": ["@ += #", "@ += #", "@ += <load> * <load>", "@ -= #", "@ = <extreme>(@, #)", "@ = #"],
    "real": ["@ += #", "@ += #", "@ = @ * 0.5 + #", "@ *= cos(<load>)", "@ = <extreme>(@, #)"],
    "u32": [*_INTEGER_UPDATES, "@ = @ * 31u + #", "@++", "@ = #"],
    "i32": [*_INTEGER_UPDATES, "@ = #"],
}


def declaration(scope):
    """A variable or a small array, and the scope that has it."""
    draft, rng = scope.draft, scope.draft.rng
    kind, name = rng.choice(KINDS), draft.name("x")
    element = WGSL_TYPES[kind]
    if rng.random() < 0.15:
        length = rng.choice([1, 2, 3, 4])
        line = f"var {name} = array<{element}, {length}>();"
        return line, scope.having(arrays=[Row(kind, name, length)])
    start = rng.choice([f"{element}(0)", f"{element}(1)", scope.expression(kind, 1)])
    return f"var {name} = {start};", scope.having(values=[(kind, name)])


def statements(scope, depth, exits=()):
    """`exits` are the statements that may leave this place early."""
    rng, lines = scope.draft.rng, []
    for _ in range(rng.choice([1, 1, 2, 2, 3] if not depth else [1, 1, 2])):
        if exits and rng.random() < 0.15:
            lines.append(f"if {scope.expression('bool', 1)} {{ {rng.choice(exits)}; }}")
        makers = [_loop] * 6 + [_branch] * 2 + [_switch, _best_so_far, _update] if depth else []
        lines += rng.choice(makers or [_update])(scope, depth - 1, exits)
    return lines


def _targets(scope):
    return [*scope.values, *((row.kind, scope.cell(row)) for row in scope.arrays if row.is_own)]


def _update(scope, *_):
    rng = scope.draft.rng
    kind, target = rng.choice(_targets(scope))
    form = scope.filled(rng.choice(UPDATES[kind]))
    if rng.random() < 0.4:
        value = scope.expression(kind, rng.choice([0, 1]))
        # A float that feeds on itself would outgrow what is exact.
        value = f"clamp({value}, -4.0, 4.0)" if WGSL_TYPES[kind] == "f32" else value
    else:
        value = scope.without_variables().expression(kind, rng.randrange(3))
    return [form.replace("@", target).replace("#", value) + ";"]


def _branch(scope, depth, exits):
    lines = block(f"if {scope.expression('bool', 1)}", statements(scope, depth, exits))
    if scope.draft.rng.random() < 0.4:
        lines += block("else", statements(scope, depth, exits))
    return lines


def _switch(scope, _, exits):
    arms = [block(head, statements(scope, 0, exits)) for head in ("case 0u, 2u:", "default:")]
    return block(f"switch ({scope.expression('u32', 0)} % 4u)", arms[0] + arms[1])


def _best_so_far(scope, *_):
    """An arg-max or arg-min, with either rule for ties."""
    draft, rng = scope.draft, scope.draft.rng
    best, where, k, extent = (*map(draft.name, ("best", "where", "k")), rng.choice([1, 3, 6]))
    value = scope.having([Index(k, extent)]).load("f32")
    order = rng.choice(["<", "<=", ">", ">="])
    start = rng.choice(["1e30" if "<" in order else "-1e30", "0.0", scope.load("f32")])
    step = f"if ({value} {order} {best}) {{ {best} = {value}; {where} = {k}; }}"
    kind, target = rng.choice(_targets(scope))
    return [
        f"var {best} = {start}; var {where} = {rng.choice([0, 0, 9])}u;",
        *counted(k, draft.size(extent), [step]),
        f"{target} += {WGSL_TYPES[kind]}({where});",
    ]


def _loop(scope, depth, exits):
    draft, rng = scope.draft, scope.draft.rng
    k, extent = draft.name("k"), rng.choice([1, 2, 3, 3, 4, 5, 8, 11, 37 if not depth else 6])
    end, other = draft.size(extent), rng.choice(scope.indices)
    data = f"{scope.without_variables().load('u32')} % {extent + 1}u"
    heads = [
        *[(f"var {k} = 0u; {k} < {end}; {k}++", Index(k, extent))] * 6,
        (f"var {k} = 1u; {k} <= {end}; {k} += {rng.choice([1, 2, 3])}u", Index(k, extent + 1)),
        (f"var {k} = {end}; {k} > 0u; {k}--", Index(f"({k} - 1u)", extent)),
        (f"var {k} = i32({end}) - 1; {k} >= 0; {k}--", Index(f"u32({k})", extent)),
        (f"var {k} = -1; {k} < i32({end}); {k}++", Index(f"u32({k} + 1)", extent + 1)),
        (f"var {k} = 1u; {k} < {end}; {k} *= 2u", Index(k, max(extent, 2))),
        (f"var {k} = {end}; {k} > 0u; {k} >>= 1u", Index(k, extent + 1)),
        (f"var {k} = 0u; {k} <= min({other.text}, 20u); {k}++", Index(k, min(other.extent, 21))),
        (f"var {k} = {other.text}; {k} < {end}; {k} += {rng.choice([1, 4])}u", Index(k, extent)),
        (f"var {k} = 0u; {k} < {data}; {k}++", Index(k, extent)),
        (f"var {k} = {data}; {k} < {end}; {k}++", Index(k, extent)),
    ]
    head, counter = rng.choice(heads)
    inner = scope.having([counter])
    lines = []
    if depth and rng.random() < 0.3:
        line, inner = declaration(inner)
        lines.append(line)
    lines += statements(inner, rng.randint(0, depth), ("break", "continue", *exits))
    if len(inner.values) > len(scope.values):
        kind, name = inner.values[-1]
        outer = [target for each, target in _targets(scope) if each == kind]
        lines += [f"{target} = max({target}, {name});" for target in outer[:1]]
    return block(f"for ({head})", lines)
