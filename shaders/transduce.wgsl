// A transducer's greedy step, for one row per workgroup: a token or the blank, and how many frames to go on by.

#include parts/ranking
#struct Emission

@bind var<storage, read> durations: array<f32>;
@bind var<storage, read_write> out: array<Emission>;

const BLANK = TOKENS - 1u;

fn emit(row: u32, token: u32) {
    table.rows[row].token = i32(token);
    table.rows[row].position += 1;
    table.rows[row].slot ^= 1;
#if BIASED
    table.rows[row].state = follow(table.rows[row].state, table.rows[row].fallback_state, i32(token)).state;
#endif
}

// Moves the row's frame on by the best duration, and returns that.
fn move_on(row: u32, token: u32) -> u32 {
    var best = 0u;
    for (var other = 1u; other < DURATIONS; other++) {
        best = select(best, other, durations[row * DURATIONS + other] > durations[row * DURATIONS + best]);
    }
    let symbols = table.rows[row].symbols + 1;
    let duration = max(best, u32(token == BLANK || symbols >= i32(MAX_SYMBOLS)));
    table.rows[row].source += i32(duration);
    table.rows[row].symbols = select(symbols, 0, duration > 0u);
    return duration;
}

fn take_step(row: u32, token: u32, likeliest: Best) -> Emission {
    if table.rows[row].source >= table.rows[row].source_end {
        table.rows[row].token = i32(NOT_SAMPLED);  // so that the other kernels skip the row
        return Emission(NOT_SAMPLED, NOT_SAMPLED, NOT_SAMPLED);
    }
    if token != BLANK {
        emit(row, token);
    }
    let logprob = logits[row * TOKENS + token] - likeliest.logit - log(likeliest.total);
    return Emission(select(f32(token), NOT_FINITE, likeliest.faults > 0u), logprob, f32(move_on(row, token)));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
#if BIASED
    copy_logits(row, thread);
#endif
    let likeliest = best_of_threads(own_best(row, thread), thread);
    var token = likeliest.token;
#if BIASED
    add_bias(row, thread);
    var is_blank = token == BLANK;  // only thread 0 needs it
    if thread == 0u {
        is_blank = is_blank && scores[row * TOKENS + BLANK] >= logits[row * TOKENS + BLANK];
        scores[row * TOKENS + BLANK] = LOWEST;
    }
    storageBarrier();
    let favoured = best_of_threads(own_best(row, thread), thread);
    token = select(favoured.token, BLANK, is_blank);
#endif
    if thread == 0u && !is_spare(row) {
        let emission = take_step(row, token, likeliest);
        out[row * MAX_STEPS + u32(table.rows[row].step)] = emission;
        table.rows[row].step += 1;
    }
}
