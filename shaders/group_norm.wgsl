// GroupNorm with one group, in three dispatches: each row's mean and variance; each sequence's,
// from those of its rows; then the result. A sequence's figures are kept at its first row.

#include parts/rows
#if !APPLY
#include parts/lane_sum
#endif

@bind var<storage, read> source: array<vec4f>;
@bind var<storage, read_write> out: array<vec4f>;
#if APPLY
@bind var<storage, read> sequences: array<vec4f>;
@bind var<storage, read> weight_and_bias: array<vec4f>;
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let wanted = table.first + (group.y * THREADS + thread) / LANES;
    let row = min(wanted, table.stop - 1u);
    let lane = thread % LANES;

#if APPLY
    let figures = sequences[table.rows[row].start];
    let scale = inverseSqrt(figures.y + EPSILON);
    for (var quad = lane; quad < QUADS && row == wanted; quad += LANES) {
        let x = (source[row * QUADS + quad] - figures.x) * scale;
        out[row * QUADS + quad] = x * weight_and_bias[quad] + weight_and_bias[QUADS + quad];
    }
#else
#if SEQUENCES
    // An item is a row's (mean, variance); a sequence's variance is theirs plus that of their means.
    let span = vec2u(vec2i(table.rows[row].start, table.rows[row].end));
    let place = span.x;
    let share = vec4f(1.0, 0.0, 0.0, 0.0) / f32(span.y - span.x);
#else
    let span = vec2u(row, row + 1u) * QUADS;
    let place = row;
    let share = vec4f(0.25 / f32(QUADS));
#endif
    var sum = vec4f();
    for (var at = span.x + lane; at < span.y; at += LANES) {
        sum += source[at];
    }
    let means = lane_sum(sum, thread);
    let mean = dot(means, share);
    var squares = vec4f();
    for (var at = span.x + lane; at < span.y; at += LANES) {
        squares += (source[at] - mean) * (source[at] - mean);
    }
    var variance = dot(lane_sum(squares, thread), share);
#if SEQUENCES
    variance += means.y * share.x;
#endif
    if lane == 0u && row == wanted {
        out[place] = vec4f(mean, variance, 0.0, 0.0);
    }
#endif
}
