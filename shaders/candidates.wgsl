// The COUNT best tokens of one row per workgroup. Each thread keeps the best that is left of its own tokens.

#include parts/ranking

#struct Candidate

@bind var<storage, read_write> out: array<Candidate>;

// The next best of the thread whose best was taken. All the threads look for it.
fn successor(row: u32, taken: Best, thread: u32) -> Best {
    var best = NO_BEST;
    for (var token = taken.token % 256u + 256u * thread; token < TOKENS; token += 256u * 256u) {
        let other = candidate($SCORES[row * TOKENS + token], token);
        if ranks_before(taken, other) {
            best = merge(best, other);
        }
    }
    return best_of_threads(best, thread);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    if has_ended(row) {
        return;
    }
#if BIASED
    copy_logits(row, thread);
#endif
    var mine = own_best(row, thread);
    let likeliest = best_of_threads(mine, thread);
#if BIASED
    add_bias(row, thread);
    mine = own_best(row, thread);
#endif

    for (var rank = 0u; rank < COUNT; rank++) {
        let taken = best_of_threads(mine, thread);
        if thread == 0u {
            let logprob = logits[row * TOKENS + taken.token] - likeliest.logit - log(likeliest.total);
            out[row * COUNT + rank] = Candidate(select(i32(taken.token), i32(NOT_FINITE), likeliest.faults > 0u), logprob);
        }
        let next = successor(row, taken, thread);
        if thread == taken.token % 256u {
            mine = next;
        }
    }
}
