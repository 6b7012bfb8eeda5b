// One row times one of its CHOSEN experts, which has EXPERT_COLUMNS of the matrix. Each run of LANES threads makes four
// of them, if they lie in this shard.

#include parts/product
#include parts/functions
#include parts/routes

@bind var<storage, read_write> out: array<$PACK>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    let rank = group.x % CHOSEN;
    var route = BEFORE_ALL;
    for (var passed = 0u; passed <= rank; passed++) {
        route = route_after(route, row);
    }
    let first_own = group.x / CHOSEN * THREADS / LANES * 4u;
    let first = route.expert * EXPERT_COLUMNS + first_own;
    if has_ended(row) || first + THREADS / LANES * 4u <= FIRST_COLUMN || first >= FIRST_COLUMN + COLUMNS {
        return;
    }

    let own = first_own + thread / LANES * 4u;
    let wanted = first + thread / LANES * 4u - FIRST_COLUMN;  // one before the shard wraps round, to lie after it
    let column = min(wanted, COLUMNS - 4u);
    let place = row * CHOSEN + rank;
#if SHARES_INPUT
    let sums = product(row, column, thread) + load_bias(column);
#else
    let sums = product(place, column, thread) + load_bias(column);
#endif
    if thread % LANES == 0u && own < EXPERT_COLUMNS && wanted < COLUMNS {
#if GATE
        // Unlike min and clamp, comparisons let a NaN through.
        let capped = select(sums, vec4f(LIMIT), sums > vec4f(LIMIT));
        let values = select(capped.xz, vec2f(-LIMIT), capped.xz < vec2f(-LIMIT));
        out[(place * EXPERT_COLUMNS + own) / 4u] = (values + 1.0) * apply_$GATE(capped.ywyw).xy;
#else
        out[(place * EXPERT_COLUMNS + own) / 4u] = sums;
#endif
    }
}
