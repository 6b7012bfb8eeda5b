// One row's attention weights, summed over its heads. Each column belongs to one thread.

#include parts/keys

@bind var<storage, read_write> out: array<f32>;

var<workgroup> softmax: array<vec2f, 64>;

fn score_of(row: u32, head: u32, slot: u32) -> f32 {
    var products = vec4f();
#for q in QUADS
    products = fma(queries[query_at(row, head) + ${q}u], cache[key_at(slot, head) + ${q}u], products);
#endfor
    return score(products);
}

// Joins two (peak, total) pairs of an online softmax.
fn merge(a: vec2f, b: vec2f) -> vec2f {
    let peak = max(a.x, b.x);
    return vec2f(peak, a.y * exp(a.x - peak) + b.y * exp(b.x - peak));
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    let span = visible(row);
    for (var column = thread; column < WIDTH; column += 64u) {
        out[row * WIDTH + column] = 0.0;
    }
    for (var head = 0u; head < HEADS; head++) {
        var mine = vec2f(LOWEST, 0.0);
        for (var slot = span.x + thread; slot < span.y; slot += 64u) {
            mine = merge(mine, vec2f(score_of(row, head, slot), 1.0));
        }
        softmax[thread] = mine;
        workgroupBarrier();
        for (var distance = 32u; distance > 0u; distance /= 2u) {
            if thread < distance {
                softmax[thread] = merge(softmax[thread], softmax[thread + distance]);
            }
            workgroupBarrier();
        }
        let whole = softmax[0];
        for (var slot = span.x + thread; slot < span.y; slot += 64u) {
            out[row * WIDTH + slot - span.x] += exp(score_of(row, head, slot) - whole.x) / whole.y;
        }
        workgroupBarrier();
    }
}
