// Argmax and its log-probability for one row per workgroup; then the row moves on to its next position.

#include parts/rows

@bind var<storage, read> logits: array<f32>;
@bind var<storage, read_write> out: array<vec2f>;

struct Best {
    logit: f32,
    token: u32,
    total: f32,  // of exp(other logit - this one)
    faults: u32,
}

var<workgroup> bests: array<Best, 256>;

// A tie goes to the lower token, as in NumPy.
fn merge(a: Best, b: Best) -> Best {
    let is_a = a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
    let logit = select(b.logit, a.logit, is_a);
    let total = a.total * exp(a.logit - logit) + b.total * exp(b.logit - logit);
    return Best(logit, select(b.token, a.token, is_a), total, a.faults + b.faults);
}

fn candidate(logit: f32, token: u32) -> Best {
    // By its bits: fast math folds every comparison that would find a NaN.
    let is_finite = (bitcast<u32>(logit) & 0x7f800000u) != 0x7f800000u;
    return Best(select(LOWEST, logit, is_finite && token < TOKENS), token, 1.0, u32(!is_finite));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    var best = Best(LOWEST, 0u, 0.0, 0u);
    // LOADS logits are fetched at once: one workgroup cannot hide the wait for each.
    for (var first = thread; first < TOKENS; first += 256u * LOADS) {
#for i in LOADS
        let logit$i = logits[row * TOKENS + min(first + 256u * ${i}u, TOKENS - 1u)];
#endfor
#for i in LOADS
        best = merge(best, candidate(logit$i, first + 256u * ${i}u));
#endfor
    }
    bests[thread] = best;
    for (var distance = 128u; distance > 0u; distance /= 2u) {
        workgroupBarrier();
        if thread < distance {
            best = merge(best, bests[thread + distance]);
            bests[thread] = best;
        }
    }
    if thread == 0u {
        let token = select(f32(best.token), NOT_FINITE, best.faults > 0u);
        out[row * MAX_STEPS + u32(table.rows[row].step)] = vec2f(token, -log(best.total));
        table.rows[row].token = i32(best.token);
        table.rows[row].position += 1;
        table.rows[row].slot += 1;
        table.rows[row].end += 1;
        table.rows[row].step += 1;
    }
}
