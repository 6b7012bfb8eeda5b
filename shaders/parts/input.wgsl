// A chain's prologue: gather and norm. A row is read as QUADS groups of four values.

#include parts/rows
#include parts/vectors
#if SOURCE_BLOCKS
#include parts/slots
#endif

@bind var<storage, read> source: array<vec4f>;

struct Input {
    first: i32,  // the row's first quad in `source`
    inside: vec2i,  // quads outside [x, y) are padding
    mean: f32,
    scale: f32,
}

// Rows past the end repeat the last, so that their threads can keep to the barriers.
fn open_input(wanted: u32) -> Input {
#if CHOSEN
    let row = wanted;  // each of a row's experts may have an input of its own
#else
    let row = min(wanted, table.stop - 1u);
#endif
#if GATHER
    let first = table.rows[row].source;
    let inside = vec2i(table.rows[row].source_start, min(table.rows[row].source_end, first + i32(QUADS / SOURCE_QUADS)));
    return Input(first * i32(SOURCE_QUADS), inside * i32(SOURCE_QUADS), 0.0, 1.0);
#else
    return Input(i32(row * QUADS), vec2i(), 0.0, 1.0);
#endif
}

fn read_raw(input: Input, quad: u32) -> vec4f {
    let wanted = input.first + i32(quad);
#if GATHER
    // Padding is loaded too, from the first place, since a branch would make each load wait for the last.
    let is_inside = input.inside.x <= wanted && wanted < input.inside.y;
    var at = select(0u, u32(wanted), is_inside);
#if SOURCE_BLOCKS
    at = place_in_blocks(at / SOURCE_QUADS, at % SOURCE_QUADS, SOURCE_QUADS);
#endif
    return select(vec4f(), source[at], is_inside);
#else
    return source[wanted];
#endif
}

fn read_input(input: Input, quad: u32) -> vec4f {
    var x = read_raw(input, quad);
#if NORM
    x = (x - input.mean) * input.scale * vectors[quad];
#endif
#if NORM_BIAS
    x += vectors[QUADS + quad];
#endif
    return x;
}

#if NORM
// Moments are taken about the row's first value, so that one pass loses nothing to a large mean.
fn pivot(input: Input) -> f32 {
#if CENTRED
    return read_raw(input, 0u).x;
#else
    return 0.0;
#endif
}

// One lane's share of the row's sum (x) and sum of squares (y).
fn moments(input: Input, lane: u32, lanes: u32) -> vec4f {
    let origin = pivot(input);
    var sums = vec4f();
    for (var first = lane; first < QUADS; first += 4u * lanes) {
#for i in 4
        let raw$i = read_raw(input, min(first + ${i}u * lanes, QUADS - 1u));
#endfor
#for i in 4
        let x$i = select(vec4f(), raw$i - origin, first + ${i}u * lanes < QUADS);
        sums += vec4f(dot(x$i, vec4f(1.0)), dot(x$i, x$i), 0.0, 0.0);
#endfor
    }
    return sums;
}

fn with_norm(input: Input, sums: vec4f) -> Input {
    let means = sums / f32(4u * QUADS);
#if CENTRED
    let variance = abs(means.y - means.x * means.x);
    return Input(input.first, input.inside, pivot(input) + means.x, inverseSqrt(variance + EPSILON));
#else
    return Input(input.first, input.inside, 0.0, inverseSqrt(means.y + EPSILON));
#endif
}
#endif
