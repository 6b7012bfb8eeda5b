// Each column's mean and deviation over a sequence's rows. With POOL they are the output; otherwise they normalise the
// rows. A workgroup has one quad of columns of one sequence.

#include parts/rows
#include parts/lane_sum

@bind var<storage, read> source: array<vec4f>;
@bind var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let sequence = table.first + group.y;
    if is_spare(sequence) {
        return;
    }
    let rows = vec2u(vec2i(table.rows[sequence].start, table.rows[sequence].end));
    let count = f32(rows.y - rows.x);
    let span = rows * QUADS + group.x;
    // Sums are taken about the first row, so that a column that never changes gives exactly zero.
    let pivot = source[span.x];
    var sum = vec4f();
    for (var at = span.x + thread * QUADS; at < span.y; at += THREADS * QUADS) {
        sum += source[at] - pivot;
    }
    let mean = pivot + lane_sum(sum, thread) / count;
#if DEVIATION
    var squares = vec4f();
    for (var at = span.x + thread * QUADS; at < span.y; at += THREADS * QUADS) {
        squares += (source[at] - mean) * (source[at] - mean);
    }
    let deviation = sqrt(lane_sum(squares, thread) / (count - 1.0));
#endif
#if POOL
    if thread == 0u {
        out[sequence * OUT_QUADS + group.x] = mean;
#if DEVIATION
        out[sequence * OUT_QUADS + QUADS + group.x] = deviation;
#endif
    }
#else
    for (var at = span.x + thread * QUADS; at < span.y; at += THREADS * QUADS) {
#if DEVIATION
        out[at] = (source[at] - mean) / (deviation + EPSILON);
#else
        out[at] = source[at] - mean;
#endif
    }
#endif
}
