// Attention weights summed over SUMMED heads from FIRST_HEAD on, in two dispatches. The first finds the logarithm of each
// head's softmax total; in the second, each thread has a column. Four rows share each key that is loaded: they are a
// vector's parts.

#include parts/keys

@bind var<storage, read> queries: array<vec4f>;
@bind var<storage, read_write> out: array<f32>;

fn four_scores(first_row: u32, summed: u32, slot: u32) -> vec4f {
    let head = FIRST_HEAD + summed;
    var products = vec4f();
    for (var quad = 0u; quad < HEAD_QUADS; quad++) {
        let key = load_key(slot, head, quad);
#for r in 4
        products[$r] += dot(queries[query_at(first_row + ${r}u, head) + quad], key);
#endfor
    }
    return scores_of(products);
}

#if TOTALS
// An online softmax.
struct Running {
    peak: vec4f,
    total: vec4f,
}

var<workgroup> softmax: array<Running, THREADS>;

fn merge(a: Running, b: Running) -> Running {
    let peak = max(a.peak, b.peak);
    return Running(peak, a.total * exp(a.peak - peak) + b.total * exp(b.peak - peak));
}

fn four_results(first_row: u32, span: vec2u, head: u32, thread: u32) -> vec4f {
    var mine = Running(vec4f(LOWEST), vec4f());
    for (var slot = span.x + thread; slot < span.y; slot += THREADS) {
        mine = merge(mine, Running(four_scores(first_row, head, slot), vec4f(1.0)));
    }
    for (var distance = THREADS / 2u; distance > 0u; distance /= 2u) {
        softmax[thread] = mine;
        workgroupBarrier();
        mine = merge(mine, softmax[thread ^ distance]);
        workgroupBarrier();
    }
    return mine.peak + log(mine.total);
}
#else
@bind var<storage, read> totals: array<f32>;

fn four_results(first_row: u32, span: vec2u, column: u32, thread: u32) -> vec4f {
    var weights = vec4f();
    for (var head = 0u; head < SUMMED && column < span.y - span.x; head++) {
        var logarithms = vec4f();
#for r in 4
        logarithms[$r] = totals[min(first_row + ${r}u, table.stop - 1u) * SUMMED + head];
#endfor
        weights += exp(four_scores(first_row, head, span.x + column) - logarithms);
    }
    return weights;
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_row = table.first + group.y * 4u;
    if is_spare(first_row) {
        return;
    }
#if TOTALS
    let column = group.x;
    let writes = thread == 0u;
#else
    let column = group.x * THREADS + thread;
    let writes = column < WIDTH;
#endif
    var results = vec4f();
    for (var row = first_row; row < min(first_row + 4u, table.stop); row++) {
        if row == first_row || any(visible(row) != visible(row - 1u)) {  // a new sequence
            results = four_results(first_row, visible(row), column, thread);
        }
        if writes {
            out[row * WIDTH + column] = results[row - first_row];
        }
    }
}
