// Sums the results of a row's CHOSEN experts, by the softmax of their scores. Each thread has one of QUADS quads.

#include parts/routes

@bind var<storage, read> source: array<vec4f>;
@bind var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    let quad = group.x * THREADS + thread;
    if is_spare(row) || quad >= QUADS {
        return;
    }
    var route = route_after(BEFORE_ALL, row);
    let best = route.score;
    var sum = source[row * CHOSEN * QUADS + quad];
    var total = 1.0;
    for (var rank = 1u; rank < CHOSEN; rank++) {
        route = route_after(route, row);
        sum += exp(route.score - best) * source[(row * CHOSEN + rank) * QUADS + quad];
        total += exp(route.score - best);
    }
    out[row * QUADS + quad] = sum / total;
}
