// Attention for one row and head per workgroup, with an online softmax. For each chunk of keys, a
// thread first scores one key; then it adds one quad of every TEAMS-th value to its running sum.

#include parts/keys

@bind var<storage, read_write> out: array<vec4f>;

const TEAMS = THREADS / QUADS;
var<workgroup> query: array<vec4f, QUADS>;
var<workgroup> scores: array<f32, THREADS>;
var<workgroup> sums: array<vec4f, THREADS>;
var<workgroup> softmax: array<vec2f, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    let head = group.x;
    let span = visible(row);
    if thread < QUADS {
        query[thread] = queries[query_at(row, head) + thread];
    }

    let team = thread / QUADS;
    let quad = thread % QUADS;
    var peak = LOWEST;
    var total = 0.0;
    var sum = vec4f();
    for (var start = span.x; start < span.y; start += THREADS) {
        let count = min(THREADS, span.y - start);
        workgroupBarrier();
        if thread < count {
            let key = key_at(start + thread, head);
            var products = vec4f();
#for q in QUADS
            products = fma(query[$q], cache[key + ${q}u], products);
#endfor
            scores[thread] = score(products);
        }
        workgroupBarrier();
        // LOADS values are fetched at once: a step has too few workgroups to hide the wait for each.
        for (var index = team; index < count && team < TEAMS; index += LOADS * TEAMS) {
            var new_peak = peak;
#for i in LOADS
            let key$i = min(index + ${i}u * TEAMS, count - 1u);
            let value$i = cache[value_at(start + key$i, head) + quad];
            new_peak = max(new_peak, scores[key$i]);
#endfor
            let decay = exp(peak - new_peak);
            peak = new_peak;
            sum *= decay;
            total *= decay;
#for i in LOADS
            let weight$i = select(0.0, exp(scores[key$i] - peak), index + ${i}u * TEAMS < count);
            sum = fma(vec4f(weight$i), value$i, sum);
            total += weight$i;
#endfor
        }
    }

    sums[thread] = sum;
    softmax[thread] = vec2f(peak, total);
    workgroupBarrier();
    if thread < QUADS {
        for (var other = thread + QUADS; other < TEAMS * QUADS; other += QUADS) {
            let new_peak = max(peak, softmax[other].x);
            let weights = exp(vec2f(peak, softmax[other].x) - new_peak);
            sum = sum * weights.x + sums[other] * weights.y;
            total = total * weights.x + softmax[other].y * weights.y;
            peak = new_peak;
        }
        out[query_at(row, head) + thread] = sum / total;
    }
}
