// Cross-attention for four rows and one head per workgroup. A search's beams attend to the same audio, so each key and
// value is read once for all of them: the four rows are a vector's parts. The steps are those of attention_row.wgsl.

#include parts/keys
#include parts/multiply

@bind var<storage, read> queries: array<vec4f>;
@bind var<storage, read_write> out: array<vec4f>;

const TEAMS = THREADS / HEAD_QUADS;
var<workgroup> query: array<mat4x4f, HEAD_QUADS>;  // a column for each of a quad's four dimensions
var<workgroup> scores: array<vec4f, THREADS>;  // and at the end, one row's sums at a time
var<workgroup> peaks: array<vec4f, THREADS>;
var<workgroup> totals: array<vec4f, THREADS>;

// Of the four, rows [first, stop) see this span.
fn attend(first_row: u32, first: u32, stop: u32, span: vec2u, head: u32, thread: u32) {
    let team = thread % TEAMS;
    let quad = thread / TEAMS;
    var peak = vec4f(LOWEST);
    var total = vec4f();
#for r in 4
    var sum$r = vec4f();
#endfor
    for (var start = span.x; start < span.y; start += THREADS) {
        let count = min(THREADS, span.y - start);
        workgroupBarrier();
        if thread < count {
            var products = vec4f();
#for q in HEAD_QUADS
            products = add_products(products, load_key(start + thread, head, ${q}u), query[$q]);
#endfor
            scores[thread] = scores_of(products);
        }
        workgroupBarrier();
        for (var index = team; index < count && quad < HEAD_QUADS; index += LOADS * TEAMS) {
            var new_peak = peak;
#for i in LOADS
            let key$i = min(index + ${i}u * TEAMS, count - 1u);
            let value$i = load_value(start + key$i, head, quad);
            new_peak = max(new_peak, scores[key$i]);
#endfor
            let decay = exp(peak - new_peak);
            peak = new_peak;
            total *= decay;
#for r in 4
            sum$r *= decay[$r];
#endfor
#for i in LOADS
            let weights$i = select(vec4f(), exp(scores[key$i] - peak), index + ${i}u * TEAMS < count);
            total += weights$i;
#for r in 4
            sum$r = fma(vec4f(weights$i[$r]), value$i, sum$r);
#endfor
#endfor
        }
    }

    // The teams agree on the highest peak, and then only need to add up.
    let leader = min(quad, HEAD_QUADS - 1u) * TEAMS;
    peaks[thread] = peak;
    totals[thread] = total;
    workgroupBarrier();
    var highest = vec4f(LOWEST);
    for (var other = leader; other < leader + TEAMS; other++) {
        highest = max(highest, peaks[other]);
    }
    var whole = vec4f();
    for (var other = leader; other < leader + TEAMS; other++) {
        whole += totals[other] * exp(peaks[other] - highest);
    }
    let share = exp(peak - highest) / whole;
#for r in 4
    scores[thread] = sum$r * share[$r];
    workgroupBarrier();
    if team == 0u && quad < HEAD_QUADS && first <= first_row + ${r}u && first_row + ${r}u < stop {
        var result = vec4f();
        for (var other = leader; other < leader + TEAMS; other++) {
            result += scores[other];
        }
        out[query_at(first_row + ${r}u, head) + quad] = result;
    }
    workgroupBarrier();
#endfor
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_row = table.first + group.y * 4u;
    let last = min(first_row + 4u, table.stop);
    let head = group.x;
    if thread < HEAD_QUADS {
        query[thread] = transpose(mat4x4f(
#for r in 4
            queries[query_at(first_row + ${r}u, head) + thread],
#endfor
        ));
    }
    for (var first = first_row; first < last;) {
        var stop = first + 1u;
        var is_wanted = !has_ended(first);
        for (; stop < last && all(visible(stop) == visible(first)); stop++) {
            is_wanted = is_wanted || !has_ended(stop);
        }
        if is_wanted {
            attend(first_row, first, stop, visible(first), head, thread);
        }
        first = stop;
    }
}
