// Finds a row's best token with the 256 threads of a workgroup: from its logits, an EDITED copy, or SUMMARIES of them.

#include parts/best

#if SUMMARIES
@bind var<storage, read> summaries: array<Best>;
#else
@bind var<storage, read> logits: array<f32>;
#endif
#if EDITED
@bind var<storage, read_write> scores: array<f32>;

fn copy_logits(row: u32, thread: u32) {
    for (var at = row * TOKENS + thread; at < (row + 1u) * TOKENS; at += 256u) {
        scores[at] = logits[at];
    }
    storageBarrier();
}
#endif

#if BIASED
#include parts/bias

// The state's own edges take the place of any for the same tokens in its fallback. Every thread must call it.
fn add_bias(row: u32, thread: u32) {
#for state in STATES
    let $state = table.rows[row].$state;
    for (var edge = $state + i32(thread); edge < edges[$state].stop; edge += 256) {
        let at = row * TOKENS + u32(edges[edge].token);
        scores[at] = logits[at] + edges[edge].bias;
    }
    storageBarrier();
#endfor
}
#endif

var<workgroup> bests: array<Best, 256>;

// Every thread must call it, and each gets the result.
fn best_of_threads(mine: Best, thread: u32) -> Best {
    var best = mine;
    bests[thread] = best;
    for (var distance = 128u; distance > 0u; distance /= 2u) {
        workgroupBarrier();
        if thread < distance {
            best = merge(best, bests[thread + distance]);
            bests[thread] = best;
        }
    }
    workgroupBarrier();
    best = bests[0];
    workgroupBarrier();
    return best;
}

// Of the thread's own tokens: every 256th.
fn own_best(row: u32, thread: u32) -> Best {
    var best = NO_BEST;
#if SUMMARIES
    for (var at = thread; at < SUMMARIES; at += 256u) {
        best = merge(best, summaries[row * SUMMARIES + at]);
    }
#else
    // LOADS scores are fetched at once: one workgroup cannot hide the wait for each.
    for (var first = thread; first < TOKENS; first += 256u * LOADS) {
#for i in LOADS
        let score$i = $SCORES[row * TOKENS + min(first + 256u * ${i}u, TOKENS - 1u)];
#endfor
#for i in LOADS
        best = merge(best, candidate(score$i, first + 256u * ${i}u));
#endfor
    }
#endif
    return best;
}
