"""A tiny decoder in WGSL, in many of the forms that people write, and the same in NumPy."""

from dataclasses import dataclass

import numpy as np

import nxpu

WIDTH, DEPTH, WORDS, CONTEXT, LAYERS = 16, 4, 261, 48, 2
HEADS = WIDTH // DEPTH
LAYOUTS = {
    "by position": "(t * GROUPS + g) * DEPTH + d",
    "by head": "(g * CONTEXT + t) * DEPTH + d",
    "by depth": "(g * DEPTH + d) * CONTEXT + t",
    "one buffer": "((LAYER * CONTEXT + t) * GROUPS + g) * DEPTH + d",
    "ring": "(t % 8 * GROUPS + g) * DEPTH + d",
}


@dataclass(frozen=True)
class Form:
    """`end` is what the loop over the cache stops before. A `window` of 0 is the whole cache.

    `attends` names the entry points that attend, and `seed` stands for minus infinity. With
    `state`, one storage buffer has both the position and the token. With `rotates_cache`, a key is
    rotated after it is appended. `edits` are pairs of old and new text, for the source.
    """

    layout: str = "by position"
    groups: int = 2
    cell: str = "f32"
    window: int = 0
    cap: float = 0
    end: str = "now.position + 1"
    learns_positions: bool = False
    picks: str = ""
    appends_if: str = "true"
    takes_mask: bool = False
    attends: str = "attend"
    seed: float = -3e38
    state: bool = False
    rotates_cache: bool = False
    edits: tuple = ()

    @property
    def weights(self):
        random = np.random.default_rng(0)
        shapes = {"table": (WORDS, WIDTH), "head": (WORDS, WIDTH), "places": (CONTEXT, WIDTH)}
        shapes |= {f"w{n}": (WIDTH + 2 * self.groups * DEPTH, WIDTH) for n in range(LAYERS)}
        drawn = {key: random.normal(0, 0.4, shape).astype("f4") for key, shape in shapes.items()}
        return {key: x for key, x in drawn.items() if key != "places" or self.learns_positions}

    @property
    def source(self):
        first = f"max(now.position + 1, {self.window}) - {self.window}" if self.window else "0u"
        score = f"{self.cap} * tanh(s / {self.cap})" if self.cap else "s"
        score += " + hidden[t]" if self.takes_mask else ""
        place = "places[now.position * WIDTH + i]" if self.learns_positions else "0"
        word = "u32" if self.cell == "packed" else self.cell
        read = "unpack2x16float({0}[i / 2])[i % 2]" if self.cell == "packed" else "f32({0}[i])"
        key = "y[WIDTH + {0}]" if self.rotates_cache else "rotated(WIDTH + {0})"

        def write(cache, value):
            if self.cell != "packed":
                return f"{cache}[cell] = {word}({value.format('i')});"
            pair = f"vec2f({value.format('i')}, {value.format('i + 1')})"
            return f"{cache}[cell / 2] = pack2x16float({pair});"

        return f"""
        enable f16;
        const WIDTH = {WIDTH}u; const DEPTH = {DEPTH}u; const CONTEXT = {CONTEXT}u;
        const GROUPS = {self.groups}u; const ROW = GROUPS * DEPTH;
        override LAYER: u32 = 0;
        struct Now {{ position: u32, length: u32, {"token: u32" if self.state else ""} }}
        @group(0) @binding(0) var<{"storage" if self.state else "uniform"}> now: Now;
        @group(0) @binding(1) var<storage> token: array<u32>;
        @group(0) @binding(2) var<storage> table: array<f32>;
        @group(0) @binding(3) var<storage> places: array<f32>;
        @group(0) @binding(4) var<storage, read_write> x: array<f32>;
        @group(0) @binding(5) var<storage, read_write> y: array<f32>;
        @group(0) @binding(6) var<storage, read_write> keys: array<{word}>;
        @group(0) @binding(7) var<storage, read_write> values: array<{word}>;
        @group(0) @binding(8) var<storage, read_write> next: array<u32>;
        @group(0) @binding(9) var<storage> hidden: array<f32, CONTEXT>;
        @group(0) @binding(10) var<storage, read_write> shares: array<f32>;
        fn key(i: u32) -> f32 {{ return {read.format("keys")}; }}
        fn value(i: u32) -> f32 {{ return {read.format("values")}; }}
        fn at(g: u32, t: u32, d: u32) -> u32 {{ return {LAYOUTS[self.layout]}; }}
        fn rotated(i: u32) -> f32 {{
            let angle = f32(now.position) * pow(100.0, -f32(i % 2) / 2);
            if (i % DEPTH < 2) {{ return y[i] * cos(angle) - y[i + 2] * sin(angle); }}
            return y[i] * cos(angle) + y[i - 2] * sin(angle);
        }}
        fn score(h: u32, t: u32) -> f32 {{
            var s = 0.0;
            for (var d = 0u; d < DEPTH; d++) {{
                s += y[h * DEPTH + d] * key(at(h / ({HEADS} / GROUPS), t, d));
            }}
            s *= 0.5;
            return {score};
        }}
        @compute @workgroup_size(WIDTH) fn embed(@builtin(local_invocation_index) i: u32) {{
            x[i] = table[{"now.token" if self.state else "token[0]"} * WIDTH + i] + {place};
        }}
        @compute @workgroup_size(1) fn project(@builtin(workgroup_id) id: vec3u) {{
            var sum = 0.0;
            for (var k = 0u; k < WIDTH; k++) {{ sum += table[id.x * WIDTH + k] * x[k]; }}
            y[id.x] = sum;
        }}
        const STEP = {2 if self.cell == "packed" else 1}u;
        @compute @workgroup_size(ROW / STEP) fn append(@builtin(local_invocation_index) n: u32) {{
            let i = n * STEP;
            if (!({self.appends_if})) {{ return; }}
            let cell = at(i / DEPTH, now.position, i % DEPTH);
            {write("keys", key)}
            {write("values", "y[WIDTH + ROW + {0}]")}
        }}
        @compute @workgroup_size(ROW / 2) fn rotate(@builtin(local_invocation_index) i: u32) {{
            let angle = f32(now.position) * pow(100.0, -f32(i % 2) / 2);
            let cell = at(i / 2, now.position, i % 2);
            let pair = vec2f(key(cell), key(cell + 2));
            keys[cell] = {word}(pair.x * cos(angle) - pair.y * sin(angle));
            keys[cell + 2] = {word}(pair.y * cos(angle) + pair.x * sin(angle));
        }}
        @compute @workgroup_size(CONTEXT, {HEADS})
        fn rate(@builtin(local_invocation_id) id: vec3u) {{
            if (id.x < {self.end}) {{ shares[id.y * CONTEXT + id.x] = score(id.y, id.x); }}
        }}
        @compute @workgroup_size({HEADS}) fn share(@builtin(local_invocation_index) h: u32) {{
            let row = h * CONTEXT;
            var peak = -3e38;
            for (var t = {first}; t < {self.end}; t++) {{ peak = max(peak, shares[row + t]); }}
            var total = 0.0;
            for (var t = {first}; t < {self.end}; t++) {{
                shares[row + t] = exp(shares[row + t] - peak);
                total += shares[row + t];
            }}
            for (var t = {first}; t < {self.end}; t++) {{ shares[row + t] /= total; }}
        }}
        @compute @workgroup_size(WIDTH) fn blend(@builtin(local_invocation_index) i: u32) {{
            let h = i / DEPTH;
            for (var t = {first}; t < {self.end}; t++) {{
                x[i] += shares[h * CONTEXT + t] * value(at(h / ({HEADS} / GROUPS), t, i % DEPTH));
            }}
        }}
        fn masked(h: u32, t: u32) -> f32 {{
            return select(score(h, t), -1e30, t + {self.window or CONTEXT} <= now.position);
        }}
        @compute @workgroup_size(CONTEXT, {HEADS})
        fn rate_all(@builtin(local_invocation_id) id: vec3u) {{
            let rated = select(score(id.y, id.x), {self.seed}, id.x > now.position);
            shares[id.y * CONTEXT + id.x] = rated;
        }}
        var<workgroup> own: array<f32, CONTEXT>;
        @compute @workgroup_size(DEPTH)
        fn stride(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) d: u32) {{
            for (var t = {first} + d; t < {self.end}; t += DEPTH) {{
                own[t] = exp(score(id.x, t));
            }}
            workgroupBarrier();
            var total = 0.0;
            var sum = 0.0;
            for (var t = {first}; t < {self.end}; t++) {{
                total += own[t];
                sum += own[t] * value(at(id.x / ({HEADS} / GROUPS), t, d));
            }}
            x[id.x * DEPTH + d] += sum / total;
        }}
        @compute @workgroup_size(WIDTH) fn mask(@builtin(local_invocation_index) i: u32) {{
            let h = i / DEPTH;
            var peak = -1e30;
            for (var t = 0u; t < {self.end}; t++) {{ peak = max(peak, masked(h, t)); }}
            var total = 0.0;
            var sum = 0.0;
            for (var t = 0u; t < {self.end}; t++) {{
                let share = exp(masked(h, t) - peak);
                total += share;
                sum += share * value(at(h / ({HEADS} / GROUPS), t, i % DEPTH));
            }}
            x[i] += sum * select(0, 1 / total, total > 0);
        }}
        @compute @workgroup_size(WIDTH) fn attend(@builtin(local_invocation_index) i: u32) {{
            let h = i / DEPTH;
            var peak = f32({self.seed});
            for (var t = {first}; t < {self.end}; t++) {{ peak = max(peak, score(h, t)); }}
            var total = 0.0;
            var sum = 0.0;
            for (var t = {first}; t < {self.end}; t++) {{
                let share = exp(score(h, t) - peak);
                total += share;
                sum += share * value(at(h / ({HEADS} / GROUPS), t, i % DEPTH));
            }}
            x[i] += sum / total;
        }}
        @compute @workgroup_size(1) fn pick() {{
            var best = 0u;
            for (var i = 1u; i < {WORDS}; i++) {{ if (y[i] > y[best]) {{ best = i; }} }}
            next[0] = best;
        }}
        var<workgroup> bests: array<u32, 4>;
        var<workgroup> peaks: array<f32, 4>;
        @compute @workgroup_size(4) fn pick_by_tree(@builtin(local_invocation_index) n: u32) {{
            var best = 0u;
            var peak = -3e38;
            for (var i = n; i < {WORDS}; i += 4) {{ if (y[i] > peak) {{ peak = y[i]; best = i; }} }}
            bests[n] = best;
            peaks[n] = peak;
            for (var gap = 2u; gap > 0; gap /= 2) {{
                workgroupBarrier();
                if (n < gap && peaks[n + gap] > peaks[n]) {{
                    peaks[n] = peaks[n + gap];
                    bests[n] = bests[n + gap];
                }}
            }}
            if (n == 0) {{ next[0] = bests[0]; }}
        }}
        """

    def compile(self, **flags):
        source = self.source
        for old, new in self.edits:
            assert old in source
            source = source.replace(old, new)
        kernel = nxpu.Source(source)
        step, caches = nxpu.Pipeline(outputs=["next" if self.picks else "scores"]), {}
        dynamic = {"position": CONTEXT - 1} | (
            {"length": CONTEXT} if "now.length" in source else {}
        )
        now = {"position": "position", "length": "length" if "length" in dynamic else 0}
        dynamic, now = ({}, {}) if self.state else (dynamic, now)
        step.dispatch(kernel, 1, entry="embed", params=now if self.learns_positions else {})
        for n in range(LAYERS):
            rows = WIDTH + 2 * self.groups * DEPTH
            step.dispatch(kernel, rows, entry="project", bind={"table": f"w{n}"})
            suffix = "" if self.layout == "one buffer" else n
            bind = {name: f"{name}{suffix}" for name in ("keys", "values")}
            caches |= dict.fromkeys(bind.values())
            layer = {"LAYER": n} if self.layout == "one buffer" else {}
            for entry in "append", *["rotate"] * self.rotates_cache, *self.attends.split():
                count = HEADS if entry == "stride" else 1
                step.dispatch(kernel, count, entry=entry, params=now, bind=bind, overrides=layer)
        step.dispatch(kernel, WORDS, entry="project", bind={"table": "head", "y": "scores"})
        if self.picks:
            step.dispatch(kernel, 1, entry=self.picks, bind={"y": "scores"})
        cells = CONTEXT * self.groups * DEPTH * LAYERS * 2 // len(caches)
        cells //= 2 if self.cell == "packed" else 1
        shapes = dict.fromkeys(caches, [cells])
        flags |= {"inout": list(caches), "dynamic": dynamic, "shapes": shapes}
        return nxpu.compile(step, weights=self.weights, **flags)

    def logits(self, tokens):
        """For each token, from the whole text at once and with no cache."""
        weights, count = self.weights, len(tokens)
        x = weights["table"][tokens].astype(float)
        x += weights["places"][:count] if self.learns_positions else 0
        back = np.subtract.outer(np.arange(count), np.arange(count))
        turns = np.exp(1j * np.arange(count)[:, None, None] * 100.0 ** (-np.arange(2) / 2))
        for n in range(LAYERS):
            heads = (x @ weights[f"w{n}"].T).reshape(count, -1, DEPTH)
            q, k, v = np.split(heads, [HEADS, HEADS + self.groups], axis=1)
            k = (k[..., :2] + 1j * k[..., 2:]) * turns
            k = np.concatenate([k.real, k.imag], axis=-1)
            stored = "f4" if self.cell == "f32" else "f2"
            k, v = (each.astype(stored).repeat(HEADS // self.groups, axis=1) for each in (k, v))
            scores = np.einsum("ihd,thd->hit", q, k) / 2
            scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
            shares = np.exp(scores) * ((back >= 0) & (back < (self.window or count)))
            mixed = np.einsum("hit,thd->ihd", shares / shares.sum(-1, keepdims=True), v)
            x = x + mixed.reshape(count, WIDTH)
        return x @ weights["head"].T
