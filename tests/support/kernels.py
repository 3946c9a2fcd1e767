"""Small kernels for tests of launches, pipelines and commands."""


def kernel(body, fields="n: u32", buffers="x y!", size="64", more=""):
    """`buffers` are names; `!` marks a writable one, and `:TYPE` gives an element type."""
    lines = [f"struct P {{ {fields} }}"] if fields else []
    for index, word in enumerate(buffers.split()):
        name, _, element = word.replace("!", "").partition(":")
        access = "read_write" if "!" in word else "read"
        declaration = f"var<storage, {access}> {name}: array<{element or 'f32'}>;"
        lines.append(f"@group(0) @binding({index}) {declaration}")
    if fields:
        lines.append("@group(1) @binding(0) var<uniform> p: P;")
    return "\n".join([*lines, more, entry("main", body, size)])


def entry(name, body, size="64"):
    return f"""@compute @workgroup_size({size})
fn {name}(@builtin(global_invocation_id) id: vec3u) {{
  let i = id.x;
  {body}
}}
"""


SCALE = kernel("if (i < p.n) { y[i] = x[i] * p.gain; }", "n: u32, gain: f32")
ADD = kernel("if (i < p.n) { y[i] = a[i] + b[i]; }", buffers="a b y!")
BUMP = kernel("if (i < p.n) { y[i] += 1.0; }", buffers="y!")
PLACE = kernel("if (i < p.n) { y[p.at + i] = x[i]; }", "n: u32, at: u32")
LOOKUP = kernel("if (i < p.n) { y[i] = table[rows[i]]; }", buffers="table rows:u32 y!")

PRODUCT = """if (i >= p.m || id.y >= p.n) { return; }
  var sum = 0.0;
  for (var k = 0u; k < p.k; k++) { sum += a[i * p.k + k] * b[k * p.n + id.y]; }
  c[i * p.n + id.y] = sum;"""
MATMUL = kernel(PRODUCT, "m: u32, n: u32, k: u32", "a b c!", "8, 8")

CONV = kernel(
    """let ow = p.w - 2u;
  if (i >= (p.h - 2u) * ow * p.co) { return; }
  let o = i % p.co; let col = i / p.co % ow; let row = i / p.co / ow;
  var sum = 0.0;
  for (var r = 0u; r < 3u; r++) { for (var s = 0u; s < 3u; s++) { for (var c = 0u; c < p.ci; c++) {
    sum += x[((row + r) * p.w + col + s) * p.ci + c] * taps[((o * 3u + r) * 3u + s) * p.ci + c];
  } } }
  y[i] = sum;""",
    "h: u32, w: u32, ci: u32, co: u32",
    "x taps y!",
)
