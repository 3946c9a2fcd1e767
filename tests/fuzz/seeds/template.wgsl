// Every feature of the preprocessor.
#include "common.inc"
#include "common.inc"
#ifndef WIDTH
#define WIDTH 8
#endif
#define SQUARE(x) ((x) * (x))
#define JOIN(a, b) a ## b
#if defined(HALF) && WIDTH % 4 == 0
enable f16;
#define ELEMENT f16
#elif !defined FAST || (WIDTH << 1) > 0x10 ? 1 : 0
#define ELEMENT \
    f32
#else
#define ELEMENT f32 /* the same */
#undef FAST
#endif

var<storage, read_write> values: array<ELEMENT>;

@compute @workgroup_size(WIDTH)
fn main(@builtin(global_invocation_id) id: JOIN(vec3, u)) {
#ifdef FAST
    values[id.x] = SQUARE(SQUARE(values[id.x] + {{X}}));
#else
    values[id.x] = twice(values[id.x]) * $X + ${X};
#endif
}
