// A row's first KEPT quads; then its new ones, times its sequence's gates; then zeros. A thread has one of QUADS quads.

#include parts/rows

@bind var<storage, read> source: array<vec4f>;
@bind var<storage, read> added: array<vec4f>;
@bind var<storage, read> gates: array<vec4f>;
@bind var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    let quad = group.x * THREADS + thread;
    if is_spare(row) || quad >= QUADS {
        return;
    }
    var x = vec4f();
    if quad < KEPT {
        x = source[row * SOURCE_QUADS + quad];
    } else if quad < KEPT + NEW_QUADS {
        x = added[row * NEW_QUADS + quad - KEPT] * gates[u32(table.rows[row].sequence) * NEW_QUADS + quad - KEPT];
    }
    out[row * QUADS + quad] = x;
}
