// Abstract numbers, constructors, operators and built-in functions.
enable f16;

const SIZE = 1 << 2;
const TABLE = array(1, 2.5, 0x1p-2, -4);
const TURN = mat2x2(0, 1, -1, 0) * mat2x2f(vec2(2, 0), vec2(0, 2));
const AXIS = normalize(cross(vec3(1, 0, 0), vec3(0.0, 2, 0)));
const BITS = insertBits(reverseBits(5u), extractBits(0xf0u, 4, 4), 8, 4) ^ ~pack4xI8(vec4(1));
const PARTS = frexp(12.0f).fract + modf(2.5f).whole + ldexp(1.0, 3) % 5 + determinant(TURN);
const_assert SIZE == 4 && all(vec2(SIZE, 7 / 2) >= vec2(3));

@group(0) @binding(0) var<storage, read> source: array<vec4<u32>, SIZE>;
@group(0) @binding(1) var<storage, read_write> result: array<vec4f>;

@compute @workgroup_size(SIZE)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let word = source[id.x][id.y % 4] >> (id.z & 31);
    let halves = vec2h(unpack2x16float(word | BITS)) * 0.5h;
    var lanes: array<vec2<i32>, 2>= array(vec2(1, 2), vec2i(bitcast<i32>(word)));
    let picked = select(lanes[0], lanes[1].yx, lanes[1] < vec2(0));
    let turned = transpose(TURN) * vec2f(picked) - vec2f(halves) * TURN;
    let eased = mix(AXIS, vec3(turned, TABLE[id.x]), smoothstep(0.0, 1.0, length(turned)));
    let scale = clamp(dot(eased, AXIS.zyx), -1, 1e3) / sqrt(PARTS) + f32(word > 1u || false);
    result[id.x] = fma(vec4(eased, 1), vec4(pow(2, scale)), unpack4x8snorm(countOneBits(word)));
}
