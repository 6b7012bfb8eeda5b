// Limits how far below its greatest value a sequence may go, for one sequence per workgroup.

#include parts/rows

@bind var<storage, read> source: array<vec4f>;
@bind var<storage, read_write> out: array<vec4f>;

var<workgroup> peaks: array<f32, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    if is_spare(row) {
        return;
    }
    let span = vec2u(vec2i(table.rows[row].start, table.rows[row].end)) * QUADS;
    var highest = vec4f(LOWEST);
    for (var at = span.x + thread; at < span.y; at += 256u) {
        highest = max(highest, source[at]);
    }
    var peak = max(max(highest.x, highest.y), max(highest.z, highest.w));
    for (var distance = 128u; distance > 0u; distance /= 2u) {
        peaks[thread] = peak;
        workgroupBarrier();
        peak = max(peak, peaks[thread ^ distance]);
        workgroupBarrier();
    }
    let least = vec4f(peak - DEPTH);
    for (var at = span.x + thread; at < span.y; at += 256u) {
        out[at] = select(source[at], least, source[at] < least) * SCALE + SHIFT;  // unlike max, it lets a NaN through
    }
}
