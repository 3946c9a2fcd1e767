"""The idioms that the compiler recognises, each with parts drawn at random.

Most draws are near misses, which must not be taken for the idiom. `{a|b}` is one of a and b, `ITEM`
is the element k of row i, and N is the length of a row.
"""

import re

from tests.differential.cases import Draft, block, ceil_div
from tests.differential.expressions import Index, Scope

EACH = "for (var k = {0u|0u|0u|0u|1u}; k < {N|N|N|N|N - 1u|min(i + 1u, N)}; k++)"
WRITE = "for (var k = 0u; k < N; k++)"
LOWEST = "{-1e30|-3.4e38|a[i * N]|0.0}"
ROW_IDIOMS = [
    f"""var top = {LOWEST}; var mass = {{0.0|0.0|1.0}};
    {EACH} << top = {{max|max|max|min}}(max(top, -9.0), ITEM); >>
    top = max(top, -9.0);
    {EACH} << mass += exp({{ITEM - top|ITEM - top|ITEM|ITEM * 0.5 - top}}); >>
    {WRITE} << y[i * N + k] = {{exp(ITEM - top) / max(mass, 1e-9)
      |ITEM - top - log(mass + 1e-3)}}; >>""",
    f"""var top = {LOWEST}; var mass = {{0.0|0.0|0.0|1.0}};
    {WRITE} << top = max(top, ITEM); >>
    {WRITE} << mass += exp({{ITEM - top|ITEM - top|ITEM|(ITEM - top) * 2.0}}); >>
    {EACH} << y[i * N + k] = {{exp(ITEM - top) / mass|exp(ITEM) / mass
      |ITEM - top - log(mass)}}; >>""",
    f"""var top = {LOWEST}; var mass = {{0.0|0.0|1.0}}; var total = {{0.0|0.0|2.0}};
    {EACH} <<
      {{||if (<bool>) << continue; >>}}
      let next = max(top, ITEM); let fade = exp(top - next); let share = exp(ITEM - next);
      mass = mass * {{fade|fade|fade|0.5}} + share;
      total = total * {{fade|fade|fade|1.0}} + {{share|share|share|fade}} * ROW_LOAD;
      top = next;
    >>
    y[i * N] = {{total / max(mass, 0.01)|total|log(mass + 0.5) + max(top, -9.0)}};""",
    f"""var mean = {{0.0|0.0|1.0}}; var spread = {{0.0|0.0|1.0}}; var count = {{0.0|0.0|0.0|1.0}};
    {EACH} <<
      {{|||if (<bool>) << continue; >>}}
      count += {{1.0|1.0|1.0|2.0}}; let gap = ITEM - mean; mean += gap / count;
      spread += gap * {{(ITEM - mean)|(ITEM - mean)|gap}};
    >>
    {WRITE} << y[i * N + k] = (ITEM - mean) * inverseSqrt(spread / f32(N) + 0.1); >>""",
    f"""var total = 0.0; var squares = {{0.0|0.0|1.0}};
    {EACH} << total += ITEM; squares += ITEM * {{ITEM|ITEM|ROW_LOAD}}; >>
    let mean = total / f32({{N|N|N + 1u}});
    let variance = squares / f32(N) {{-|-|+}} mean * {{mean|mean|total}};
    {WRITE} << y[i * N + k] = (ITEM - mean) / sqrt(abs(variance) + 0.5) * ROW_LOAD; >>""",
    f"""var total = <quarter>; var lost = {{0.0|0.0|0.25}};
    {EACH} <<
      let part = ITEM {{-|-|+}} lost; let next = total + part;
      lost = (next - total) - {{part|part|ITEM}}; total = next;
    >>
    y[i * N] = total;""",
    f"""var total = <quarter>;
    {EACH} <<
      let before = total;
      total = {{total + ITEM|total + ITEM|max(total, ITEM)|total * 0.5 + ITEM|ITEM}};
      y[i * N + {{k|k|N - 1u - k|k / 2u}}] {{=|=|+=}} {{total|before|total - before * ITEM}};
    >>""",
    f"""var best = {{0u|0u|N - 1u}};
    {EACH} <<
      if (a[i * N + k] {{<|<=|>|>=}} a[i * N + best] {{|||&& <bool>|+ 0.5}}) << best = k; >>
    >>
    y[i * N] = {{f32(best)|a[i * N + best]}};""",
    f"""var found = {{N|0u}};
    {EACH} << if (ITEM <order> <quarter>) << found = k; {{break;|break;||return;}} >> >>
    y[i * N] = f32(found);""",
    f"""{WRITE} <<
      let z = ITEM * {{1.0|1.0|3.0|-1.0}}; let cubic = z + {{0.044715|0.044715|0.05}} * z * z * z;
      y[i * N + k] = {{0.5 * z * (1.0 + tanh(clamp(0.7978846 * cubic, -9.0, 9.0)))
        |z / (1.0 + exp({{-z|-1.702 * z|z}}))|z * clamp(z + 3.0, 0.0, {{6.0|5.0}}) / 6.0
        |select(z * {{0.1|2.0|-0.5|ROW_LOAD}}, z, z > <quarter>)|max(z, z * {{0.2|1.5|ROW_LOAD}})
        |select(exp(min(z, 0.0)) - 1.0, z, z > <quarter>)|clamp(z, <quarter>, 6.0)
        |log(1.0 + exp(z))|select(z, 0.0, abs(z) == <quarter>)|min(max(z, <quarter>), <quarter>)}};
    >>""",
]
# Kernels that are right only because of how they round, or of what they leave unread.
SEED = "{-1e30|-1e30|-3e38|-3.4e38|-1e9|-65504.0}"
BASE = "{101325.0|a[i * N]|ROW_LOAD|47.3769}"
SCORE = "{ITEM|ITEM|(ITEM + (1.0 - ROW_LOAD) * -1e9)|select(ITEM, -1e30, ROW_LOAD > 1.0)}"
DELICATE_IDIOMS = [
    f"""var total = 0.0;
    {EACH} << total {{+=|-=}} {{1.0|0.3|ROW_LOAD}} * (ITEM - {BASE}); >>
    y[i * N] = {{total|total / f32(N)|floor(total / 41.0)}};""",
    f"""{WRITE} <<
      y[i * N + k] =
        {{|floor|round}}((ITEM - {BASE}) {{*|/}} {{41.0|111320.0|ROW_LOAD}} + <quarter>);
    >>""",
    f"""var size = {{0.0|1e-30}}; var total = 0.0;
    {WRITE} << size = max(size, abs(ITEM)); >>
    {EACH} << let r = {{ITEM / size|ITEM * (1.0 / size)|ITEM * 1e-18}}; total += r * r; >>
    {WRITE} << y[i * N + k] = ITEM {{/ size / sqrt(total + 1.0)
      |* min(1.0, inverseSqrt(total))}}; >>""",
    f"""var top = {SEED}; var mass = 0.0; var scores: array<f32, 40>;
    {WRITE} << scores[k] = {SCORE}; top = max(top, scores[k]); >>
    {WRITE} << mass += exp(scores[k] - top); >>
    {WRITE} << y[i * N + k] = exp(scores[k] - top) {{/ mass|* select(0.0, 1.0 / mass, mass > 0.0)
      |/ select(mass, 1.0, mass == 0.0)|/ max(mass, 1e-20)|/ (mass + 1e-9)}}; >>""",
    f"""var top = {SEED}; var mass = 0.0; var total = 0.0;
    {EACH} <<
      let s = {SCORE}; {{|||if (s <= -1e30) << continue; >>}}
      let next = max(top, s);
      let fade = {{exp(top - next)|select(exp(top - next), 0.0, top <= -1e30)}};
      let share = {{exp(s - next)|select(0.0, exp(s - next), next > -1e30)}};
      mass = mass * fade + share; total = total * fade + share * ROW_LOAD; top = next;
    >>
    y[i * N] = {{total / mass|select(0.0, total / mass, mass > 0.0)|total / max(mass, 1e-6)}};""",
    f"""var best = {SEED}; var which = {{-1|0|3}};
    {EACH} << if ({{|-}}ITEM {{>|>|>=}} best) << best = ITEM; which = i32(k); >> >>
    y[i * N] = {{f32(which)|f32(which)|select(0.0, best, which >= 0)|exp(a[i * N] - best)}};""",
    f"""{WRITE} <<
      var total = 0.0;
      for (var j = 0u; j < N; j++) <<
        let gate = a[i * N + j];
        if ({{gate != 0.0|gate > 1.0|j % 3u != 1u|j < i + 1u}}) << total += gate * b[j * N + k]; >>
      >>
      y[i * N + k] = total;
    >>""",
    f"""{WRITE} <<
      let z = ITEM; let word = bitcast<u32>(z) & 0x7fffffffu;
      y[i * N + k] = {{(z - f32(f16(z))) * 2048.0|select(z, 0.0, word {{>|>=}} 0x7f800000u)
        |log(1.0 / (1.0 + exp(-clamp(z * 9.0, -20.0, 20.0))))|exp2(floor(log2(abs(z) + 1.0)))
        |log(max(1.0 / (1.0 + exp(-z)), 1e-12))|(z + 8388608.0) * 0.5 - 4194304.0}};
    >>""",
]


def _drawn(rng, template):
    while choice := re.search(r"\{([^{}]*)\}", template):
        picked = rng.choice(choice[1].split("|"))
        template = template[: choice.start()] + picked + template[choice.end() :]
    return template.replace("<<", "{").replace(">>", "}")


def row_kernel(rng, idioms=ROW_IDIOMS):
    """Statistics of each row."""
    draft, rows, length = Draft(rng), rng.choice([1, 2, 5]), rng.choice([1, 2, 3, 6, 9, 40])
    scope = Scope(draft, (Index("i", rows), Index("k", length)))
    draft.buffer("a", "f32", rows * length)
    draft.buffer("y", "f32", rows * length, writable=True)
    item = _drawn(rng, "{a[i * N + k]|a[i * N + k]|(a[i * N + k] * <quarter>)|<load>}")
    text = _drawn(rng, rng.choice(idioms)).replace("ITEM", scope.filled(item))
    if "b[j" in text:
        draft.buffer("b", "f32", length * length)
    text = scope.filled(text.replace("ROW_LOAD", scope.load("f32")))
    text = re.sub(r"\bN\b", draft.size(length), text)
    lines = ["let i = global.x;", f"if (i >= {draft.size(rows)}) {{ return; }}"]
    lines += [line.removeprefix("    ") for line in text.split("\n")]
    return draft.case(lines, [4], [ceil_div(rows, 4)])


def delicate_kernel(rng):
    return row_kernel(rng, DELICATE_IDIOMS)


def tiled_kernel(rng):
    """A matrix product through workgroup tiles. Ragged tiles are zeroed, or stale, or cut short."""
    draft, side = Draft(rng), rng.choice([2, 4])
    rows, columns, depth = (rng.choice([1, 3, 4, 7, 8]) for _ in range(3))
    sizes = {"M": rows, "N": columns, "K": depth, "SIDE": side}
    draft.buffer("a", "f32", rows * depth)
    draft.buffer("b", "f32", depth * columns)
    draft.buffer("y", "f32", rows * columns, writable=True, is_read=True)
    for name in ("left", "right"):
        draft.declarations[name] = f"var<workgroup> {name}: array<f32, {side * side}>;"
    fill = "{0.0|0.0|0.0|1.0}"
    turn = [
        f"{{left[t] = {fill};|left[t] = {fill};|}} {{right[t] = {fill};|right[t] = {fill};|}}",
        "if (row < M && base + x < K) << left[t] = a[row * K + base + x]; >>",
        "if (column < N && base + z < K) << right[t] = b[{(base + z) * N + column"
        "|column * K + base + z}]; >>",
        "workgroupBarrier();",
        "for (var k = 0u; k < {SIDE|SIDE|min(SIDE, K - base)|SIDE - 1u}; k++) <<",
        "  total += left[{z * SIDE + k|z * SIDE + k|k * SIDE + z}] {*|*|*|-} right[k * SIDE + x];",
        ">>",
        "workgroupBarrier();",
    ]
    lines = [
        "let x = t % SIDE; let z = t / SIDE; let row = global.y; let column = global.x;",
        "var total = 0.0; left[t] = 0.0; right[t] = 0.0;",
        *block("for (var base = 0u; base < K; base += SIDE)", [_drawn(rng, line) for line in turn]),
        _drawn(rng, "if (row < M && column < N) << y[row * N + column] {=|=|+=} total; >>"),
    ]
    lines = [re.sub(r"\b([MNK]|SIDE)\b", lambda n: draft.size(sizes[n[0]]), line) for line in lines]
    return draft.case(lines, [side, side], [ceil_div(columns, side), ceil_div(rows, side)])
