// Flash attention: 32 rows of one head share each tile of keys and values. Four threads hold a
// row's query in registers, take THREAD_KEYS keys of every tile each, and merge their sums at the end.

#include parts/keys

@bind var<storage, read_write> out: array<vec4f>;

const TILE_KEYS = 4u * THREAD_KEYS;
const VALUES = TILE_KEYS * QUADS;  // where the values begin in the tile
var<workgroup> tile: array<vec4f, 2u * VALUES>;
var<workgroup> softmax: array<vec2f, 32>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_row = table.first + group.y * 32u;
    let member = thread % 32u;
    let quarter = thread / 32u;
    let row = min(first_row + member, table.stop - 1u);
    let head = group.x;
    let mine = visible(row);
    var span = visible(first_row);
    for (var index = 1u; index < 32u; index++) {
        let other = visible(first_row + index);
        span = vec2u(min(span.x, other.x), max(span.y, other.y));
    }

#for q in QUADS
    let query$q = queries[query_at(row, head) + ${q}u];
    var sum$q = vec4f();
#endfor
    var peak = LOWEST;
    var total = 0.0;

    for (var start = span.x; start < span.y; start += TILE_KEYS) {
        for (var at = thread; at < VALUES; at += 128u) {
            let slot = min(start + at / QUADS, span.y - 1u);
            tile[at] = cache[key_at(slot, head) + at % QUADS];
            tile[VALUES + at] = cache[value_at(slot, head) + at % QUADS];
        }
        workgroupBarrier();

        let first_key = quarter * THREAD_KEYS;
        var new_peak = peak;
#for k in THREAD_KEYS
        var products$k = vec4f();
#for q in QUADS
        products$k = fma(query$q, tile[(first_key + ${k}u) * QUADS + ${q}u], products$k);
#endfor
        let sees$k = start + first_key + ${k}u >= mine.x && start + first_key + ${k}u < mine.y;
        let score$k = select(LOWEST, score(products$k), sees$k);
        new_peak = max(new_peak, score$k);
#endfor

        let decay = exp(peak - new_peak);
        peak = new_peak;
        total *= decay;
#for q in QUADS
        sum$q *= decay;
#endfor
#for k in THREAD_KEYS
        if sees$k {
            let weight = exp(score$k - peak);
            total += weight;
#for q in QUADS
            sum$q = fma(vec4f(weight), tile[VALUES + (first_key + ${k}u) * QUADS + ${q}u], sum$q);
#endfor
        }
#endfor
        workgroupBarrier();
    }

    for (var giver = 1u; giver < 4u; giver++) {
        if quarter == giver {
            softmax[member] = vec2f(peak, total);
#for q in QUADS
            tile[${q}u * 32u + member] = sum$q;
#endfor
        }
        workgroupBarrier();
        if quarter == 0u {
            let new_peak = max(peak, softmax[member].x);
            let weights = exp(vec2f(peak, softmax[member].x) - new_peak);
            total = total * weights.x + softmax[member].y * weights.y;
            peak = new_peak;
#for q in QUADS
            sum$q = sum$q * weights.x + tile[${q}u * 32u + member] * weights.y;
#endfor
        }
        workgroupBarrier();
    }
    if quarter == 0u && first_row + member < table.stop {
#for q in QUADS
        out[query_at(row, head) + ${q}u] = sum$q / total;
#endfor
    }
}
