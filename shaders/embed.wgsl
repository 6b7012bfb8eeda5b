// Looks up each row's token or position, if it lies in this shard of the matrix.

#include weights/$TYPE
#include parts/rows

@bind var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    let quad = group.x * 64u + thread;
    let token = table.rows[row].$COLUMN - i32(FIRST_TOKEN);
    if !is_spare(row) && quad < QUADS && token >= 0 && token < i32(TOKENS) {
        out[row * QUADS + quad] = SCALE * decode(u32(token) * QUADS + quad);
    }
}
