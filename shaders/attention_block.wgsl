// Flash attention as two products in register tiles, for GPUs with registers and workgroup memory to spare. A workgroup
// of 8 × 16 threads has 16 × QUERIES rows of one head, and takes 32 keys at a time. Each thread scores its QUERIES rows
// against four of the keys; then it adds up every eighth quad of those rows' values.

#include parts/keys
#include parts/multiply

@bind var<storage, read> queries: array<vec4f>;
@bind var<storage, read_write> out: array<vec4f>;

const ROWS = 16u * QUERIES;
const STRIDE = HEAD_QUADS | 1u;  // odd, so that neighbouring rows begin in different memory banks
var<workgroup> query_tile: array<vec4f, ROWS * STRIDE>;
var<workgroup> slot_tile: array<vec4f, 32u * STRIDE>;  // the keys, and then the values
var<workgroup> weight_tile: array<vec4f, ROWS * 9u>;  // a row's quad x is for keys x, x + 8, x + 16 and x + 24
var<workgroup> partials: array<f32, ROWS * 8u>;  // from each of a row's threads

fn sequence_of(row: u32) -> i32 {
#if CROSS
    return table.rows[row].audio_start;
#else
    return table.rows[row].start;
#endif
}

// `first_quad` selects the keys or the values. Slots from `stop` on repeat the last.
fn load_tile(start: u32, stop: u32, head: u32, first_quad: u32, thread: u32) {
    for (var at = thread; at < 32u * HEAD_QUADS; at += 128u) {
        slot_tile[at % 32u * STRIDE + at / 32u] = load_key(min(start + at % 32u, stop - 1u), head, first_quad + at / 32u);
    }
}

// The same quad of the four slots that go with `x`.
fn four_slots(x: u32, quad: u32) -> mat4x4f {
    let at = x * STRIDE + quad;
    return mat4x4f(slot_tile[at], slot_tile[at + 8u * STRIDE], slot_tile[at + 16u * STRIDE], slot_tile[at + 24u * STRIDE]);
}

// Rows [first, stop) are one sequence. Done apart, none can get a NaN from another's values.
fn attend(first_row: u32, first: u32, stop: u32, head: u32, thread: u32) {
    let x = thread % 8u;
    let y = thread / 8u;
    var span = visible(first);
    for (var row = first + 1u; row < stop; row++) {
        span = vec2u(min(span.x, visible(row).x), max(span.y, visible(row).y));
    }
#for r in QUERIES
    let member$r = y + 16u * ${r}u;
    let seen$r = visible(first_row + member$r);
    var peak$r = LOWEST;
    var total$r = 0.0;
#for q in SUM_QUADS
    var sum${r}_$q = vec4f();
#endfor
#endfor

    for (var start = span.x; start < span.y; start += 32u) {
        load_tile(start, span.y, head, 0u, thread);
        workgroupBarrier();
#for r in QUERIES
        var products$r = vec4f();
#if RELATIVE
        let distance$r = i32(start + x) - table.rows[min(first_row + member$r, table.stop - 1u)].slot;
#endif
#endfor
        for (var quad = 0u; quad < HEAD_QUADS; quad++) {
            let keys = transpose(four_slots(x, quad));
#for r in QUERIES
            products$r = add_products(products$r, query_tile[member$r * STRIDE + quad], keys);
#if RELATIVE
            products$r += vec4f(1.0) * mat4x4f(
#for k in 4
                position_terms(query_tile[member$r * STRIDE + quad], distance$r + 8 * $k, head, quad),
#endfor
            );
#endif
#endfor
        }
        let slots = vec4u(start + x) + vec4u(0u, 8u, 16u, 24u);
#for r in QUERIES
        let sees$r = slots - seen$r.x < vec4u(seen$r.y - seen$r.x);
        let scores$r = select(vec4f(LOWEST), scores_of(products$r), sees$r);
        partials[8u * member$r + x] = max(max(scores$r.x, scores$r.y), max(scores$r.z, scores$r.w));
#endfor
        workgroupBarrier();

        load_tile(start, span.y, head, KV_HEADS * HEAD_QUADS, thread);
#for r in QUERIES
        let before$r = peak$r;
#for other in 8
        peak$r = max(peak$r, partials[8u * member$r + ${other}u]);
#endfor
        let decay$r = exp(before$r - peak$r);
        let weights$r = select(vec4f(), exp(scores$r - peak$r), sees$r);
        weight_tile[9u * member$r + x] = weights$r;
        total$r = total$r * decay$r + dot(weights$r, vec4f(1.0));
#for q in SUM_QUADS
        sum${r}_$q *= decay$r;
#endfor
#endfor
        workgroupBarrier();

        for (var four = 0u; four < 8u; four++) {
#for q in SUM_QUADS
            let values$q = four_slots(four, min(x + 8u * ${q}u, HEAD_QUADS - 1u));
#endfor
#for r in QUERIES
            let shares$r = weight_tile[9u * member$r + four];
#for q in SUM_QUADS
            sum${r}_$q = add_products(sum${r}_$q, shares$r, values$q);
#endfor
#endfor
        }
        workgroupBarrier();
    }

#for r in QUERIES
    partials[8u * member$r + x] = total$r;
#endfor
    workgroupBarrier();
#for r in QUERIES
    total$r = 0.0;
#for other in 8
    total$r += partials[8u * member$r + ${other}u];
#endfor
    let row$r = first_row + member$r;
#for q in SUM_QUADS
    if first <= row$r && row$r < stop && x + 8u * ${q}u < HEAD_QUADS {
        out[query_at(row$r, head) + x + 8u * ${q}u] = sum${r}_$q / with_sink(total$r, peak$r, head);
    }
#endfor
#endfor
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_row = table.first + group.y * ROWS;
    if is_spare(first_row) {
        return;
    }
    let head = group.x;
    for (var at = thread; at < ROWS * HEAD_QUADS; at += 128u) {
        let member = at / HEAD_QUADS;
        query_tile[member * STRIDE + at % HEAD_QUADS] = queries[query_at(first_row + member, head) + at % HEAD_QUADS];
    }
    let last = min(first_row + ROWS, table.stop);
    for (var first = first_row; first < last;) {
        var stop = first + 1u;
        while stop < last && sequence_of(stop) == sequence_of(first) {
            stop++;
        }
        attend(first_row, first, stop, head, thread);
        first = stop;
    }
}
