// Chooses a token for one row per workgroup; then the row moves on to its next position.
// Given the embedding, it also makes the next step's input, of QUADS quads.

#if QUADS
#include weights/$TYPE
#endif
#include parts/ranking

@bind var<storage, read_write> out: array<vec2f>;
#if QUADS
@bind var<storage, read_write> embedded: array<vec4f>;  // the next step's input
#endif

#if SAMPLED
#include parts/sampling
#endif

fn report(row: u32, token: u32, likeliest: Best) {
    var logprob = -log(likeliest.total);
#if !SUMMARIES
    logprob += logits[row * TOKENS + token] - likeliest.logit;
#endif
    let id = select(select(f32(token), NOT_FINITE, likeliest.faults > 0u), NOT_SAMPLED, has_ended(row));
    out[row * MAX_STEPS + u32(table.rows[row].step)] = vec2f(id, logprob);
}

fn advance(row: u32, token: i32) {
    if has_ended(row) {
        table.rows[row].step += 1;
        return;
    }
    table.rows[row].token = token;
#for end in END_TOKENS
    if token == $end {
        table.rows[row].token = i32(NOT_SAMPLED);
    }
#endfor
#if BIASED
    table.rows[row].state = follow(table.rows[row].state, table.rows[row].fallback_state, token).state;
#endif
#for column in ADVANCED
    table.rows[row].$column += 1;
#endfor
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
#if EDITED
    copy_logits(row, thread);
#endif
    let likeliest = best_of_threads(own_best(row, thread), thread);
#if BIASED
    add_bias(row, thread);
    let best = best_of_threads(own_best(row, thread), thread);
#else
    let best = likeliest;
#endif
#if SAMPLED
    let token = draw(row, thread, best);
#else
    let token = best.token;
#endif

#if QUADS
    for (var quad = thread; quad < QUADS; quad += 256u) {
        embedded[row * QUADS + quad] = SCALE * decode(token * QUADS + quad);
    }
#endif
    if thread == 0u && !is_spare(row) {
        report(row, token, likeliest);
        advance(row, i32(token));
    }
}
