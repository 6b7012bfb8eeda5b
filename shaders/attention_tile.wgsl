// Flash attention: 32 rows of one head share each tile of 16 keys and values. A whole head would not fit a thread's
// registers, so four threads share a row. Each scores half of the keys against half of the query; then each adds up a
// quarter of the values' quads.

#include parts/keys

@bind var<storage, read> queries: array<vec4f>;
@bind var<storage, read_write> out: array<vec4f>;

// Both by quad, then key. In fours, since wgpu checks the bounds of every index that is not a constant.
var<workgroup> key_tile: array<array<vec4f, 4>, 4u * HEAD_QUADS>;
var<workgroup> value_tile: array<array<vec4f, 4>, 4u * HEAD_QUADS>;
// By half of the query, then four keys, then row.
var<workgroup> product_tile: array<vec4f, 2u * 4u * 32u>;

// Rows before `stop` whose keys touch, and the slots of all those keys. Other sequences' may lie far away.
struct Neighbours {
    stop: u32,
    span: vec2u,
}

fn neighbours(first: u32, stop: u32) -> Neighbours {
    var found = Neighbours(first + 1u, visible(first));
    for (; found.stop < stop; found.stop++) {
        let other = visible(found.stop);
        if other.x > found.span.y || other.y < found.span.x {
            break;
        }
        found.span = vec2u(min(found.span.x, other.x), max(found.span.y, other.y));
    }
    return found;
}

// Two keys at a time: four would not fit beside the largest query.
fn add_products(sums: vec2f, query: vec4f, a: vec4f, b: vec4f) -> vec2f {
    let keys = transpose(mat2x4f(a, b));
    return fma(query.xx, keys[0], fma(query.yy, keys[1], fma(query.zz, keys[2], fma(query.ww, keys[3], sums))));
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_row = table.first + group.y * 32u;
    if is_spare(first_row) {
        return;
    }
    let stop = min(first_row + 32u, table.stop);
    let member = thread % 32u;
    let quarter = thread / 32u;
    let row = first_row + member;
    let head = group.x;

    // Where the quads do not divide evenly, the later threads' shares overlap the earlier ones'.
    let half = quarter % 2u;
    let first_query = half * (HEAD_QUADS - QUERY_QUADS);
    let first_sum = min(quarter * SUM_QUADS, HEAD_QUADS - SUM_QUADS);
#for q in QUERY_QUADS
    let query$q = queries[query_at(row, head) + first_query + ${q}u] * f32(first_query + ${q}u >= half * QUERY_QUADS);
#endfor
#for q in SUM_QUADS
    var sum$q = vec4f();
#endfor
    var peak = LOWEST;
    var total = 0.0;

    for (var first = first_row; first < stop;) {
        let served = neighbours(first, stop);
        let mine = select(vec2u(), visible(row), first <= row && row < served.stop);
        first = served.stop;
        for (var start = served.span.x; start < served.span.y; start += 16u) {
            for (var at = thread; at < 16u * HEAD_QUADS; at += 128u) {
                let slot = min(start + at % 16u, served.span.y - 1u);
                key_tile[at / 4u][at % 4u] = load_key(slot, head, at / 16u);
                value_tile[at / 4u][at % 4u] = load_value(slot, head, at / 16u);
            }
            workgroupBarrier();

            for (var four = quarter / 2u; four < 4u; four += 2u) {
                var low = vec2f();
                var high = vec2f();
#for q in QUERY_QUADS
                let at$q = 4u * (first_query + ${q}u) + four;
                low = add_products(low, query$q, key_tile[at$q][0], key_tile[at$q][1]);
                high = add_products(high, query$q, key_tile[at$q][2], key_tile[at$q][3]);
#endfor
                product_tile[(4u * half + four) * 32u + member] = vec4f(low, high);
            }
            workgroupBarrier();

            for (var four = 0u; four < 4u; four++) {
                let slots = vec4u(start + 4u * four) + vec4u(0u, 1u, 2u, 3u);
                let sees = slots - mine.x < vec4u(mine.y - mine.x);
                let products = product_tile[four * 32u + member] + product_tile[(4u + four) * 32u + member];
                let scores = select(vec4f(LOWEST), scores_of(products), sees);
                let best = max(max(scores.x, scores.y), max(scores.z, scores.w));
                if best > peak {
                    let decay = exp(peak - best);
                    peak = best;
                    total *= decay;
#for q in SUM_QUADS
                    sum$q *= decay;
#endfor
                }
                let weights = exp(scores - peak);
#for k in 4
                if sees[$k] {  // a weight of zero would not do: another sequence's values may be NaN
                    total += weights[$k];
#for q in SUM_QUADS
                    sum$q = fma(vec4f(weights[$k]), value_tile[4u * (first_sum + ${q}u) + four][$k], sum$q);
#endfor
                }
#endfor
            }
            workgroupBarrier();
        }
    }

    total = with_sink(total, peak, head);
#for q in SUM_QUADS
    if row < stop && first_sum + ${q}u >= quarter * SUM_QUADS {
        out[query_at(row, head) + first_sum + ${q}u] = sum$q / total;
    }
#endfor
}
