// Attention for one row and head per workgroup, with an online softmax. For each chunk of keys, a
// thread first scores one key; then it adds one quad of every TEAMS-th value to its running sum.
// Given a matrix, the workgroup first makes its own query, which saves a dispatch.

#if TYPE
#include parts/product
#else
@bind var<storage, read> queries: array<vec4f>;
#endif
#include parts/keys

@bind var<storage, read_write> out: array<vec4f>;

#if LINEAGE
#struct Node

@bind var<storage, read> lineage: array<Node>;

var<workgroup> slots: array<u32, THREADS>;  // of the chunk's keys

// The slot in which a beam's key lies.
fn ancestor(row: u32, key: i32) -> u32 {
    let beam = table.rows[row];
    let inherited = lineage[beam.slot - (beam.end - 1 - key)].slot;
    return u32(select(select(beam.slot, inherited, key < beam.end - 1), key, key < beam.fork));
}
#endif

const TEAMS = THREADS / HEAD_QUADS;
var<workgroup> query: array<vec4f, HEAD_QUADS>;
var<workgroup> scores: array<f32, THREADS>;
var<workgroup> sums: array<vec4f, THREADS>;
var<workgroup> softmax: array<vec2f, THREADS>;

fn make_query(row: u32, head: u32, thread: u32) {
#if TYPE
    for (var first = 0u; first < HEAD_QUADS; first += THREADS / LANES) {
        let quad = first + thread / LANES;
        let column = 4u * (head * HEAD_QUADS + min(quad, HEAD_QUADS - 1u));
        let made = product(row, column, thread) + load_bias(column);
        if thread % LANES == 0u && quad < HEAD_QUADS {
            query[quad] = made;
        }
    }
#else
    if thread < HEAD_QUADS {
        query[thread] = queries[query_at(row, head) + thread];
    }
#endif
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    let head = group.x;
    if has_ended(row) {
        return;
    }
    let span = visible(row);
    make_query(row, head, thread);

    let team = thread % TEAMS;
    let quad = thread / TEAMS;
    var peak = LOWEST;
    var total = 0.0;
    var sum = vec4f();
    for (var start = span.x; start < span.y; start += THREADS) {
        let count = min(THREADS, span.y - start);
        workgroupBarrier();
        if thread < count {
#if LINEAGE
            let slot = ancestor(row, i32(start + thread));
            slots[thread] = slot;
#else
            let slot = start + thread;
#endif
            var products = vec4f();
#for q in HEAD_QUADS
            products = fma(query[$q], load_key(slot, head, ${q}u), products);
#if RELATIVE
            products += position_terms(query[$q], i32(slot) - table.rows[row].slot, head, ${q}u);
#endif
#endfor
            scores[thread] = scores_of(vec4f(dot(products, vec4f(1.0)))).x;
        }
        workgroupBarrier();
        // LOADS values are fetched at once: a step has too few workgroups to hide the wait for each.
        for (var index = team; index < count && quad < HEAD_QUADS; index += LOADS * TEAMS) {
            var new_peak = peak;
#for i in LOADS
            let key$i = min(index + ${i}u * TEAMS, count - 1u);
#if LINEAGE
            let value$i = load_value(slots[key$i], head, quad);
#else
            let value$i = load_value(start + key$i, head, quad);
#endif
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
    if team == 0u && quad < HEAD_QUADS {
        for (var other = thread + 1u; other < thread + TEAMS; other++) {
            let new_peak = max(peak, softmax[other].x);
            let weights = exp(vec2f(peak, softmax[other].x) - new_peak);
            sum = sum * weights.x + sums[other] * weights.y;
            total = total * weights.x + softmax[other].y * weights.y;
            peak = new_peak;
        }
        out[query_at(row, head) + quad] = sum / with_sink(total, peak, head);
    }
}
