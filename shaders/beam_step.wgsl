// One step of one beam search, by the workgroup of its first row. wavo/graph/search.py explains the records.
// The threads weigh and rank the extensions, one of them chooses, and then they all rewrite the lineage.

#include parts/rows
#if BIASED
#include parts/bias
#endif

#struct Candidate
#struct Search
#struct Node
#struct Beam

@bind var<storage, read> candidates: array<Candidate>;
@bind var<storage, read> searches: array<Search>;
@bind var<storage, read_write> lineage: array<Node>;
@bind var<storage, read_write> out: array<Beam>;

// A beam with one of its candidates.
struct Extension {
    score: f32,
    after_refund: f32,
    logprob: f32,
    bonus: f32,
    parent: i32,
    token: i32,
    state: i32,
    ending: i32,
    kept: i32,
}

// Where a search stands. Every thread has a copy.
struct Progress {
    row: i32,
    beams: i32,  // 0 if the workgroup has nothing to do
    fork: i32,
    step: i32,
    max_tokens: i32,
}

const THREADS = 64;
const MOST = MAX_BEAMS * CANDIDATES;
var<workgroup> extensions: array<Extension, MOST>;
var<workgroup> turns: array<i32, 2u * MOST>;  // by score and by score after any refund, in turns; -1 is a repeat
var<workgroup> growing: array<i32, MAX_BEAMS>;
var<workgroup> grown: i32;
var<workgroup> best_mean: f32;
var<workgroup> outcome: Beam;  // the status, and any hypothesis that has finished

fn node_at(search: Progress, beam: i32, step: i32) -> i32 {
    return search.fork + beam * search.max_tokens + step;
}

fn is_end(token: i32) -> bool {
    var found = false;
#for end in END_TOKENS
    found = found || token == $end;
#endfor
    return found;
}

fn from_the_end(search: Progress, extension: Extension, back: i32) -> i32 {
    let earlier = lineage[node_at(search, extension.parent, search.step - back)].token;
    return select(earlier, extension.token, back == 0);
}

// If its tokens end in a loop, their length with one copy of its block kept; else 0.
fn without_loop(search: Progress, extension: Extension, rule: i32) -> i32 {
    let count = search.step + 1;
    for (var size = 1; size <= min(searches[search.row].longest_block[rule], count / 2); size++) {
        var repeated = 0;
        while repeated + size < count
            && from_the_end(search, extension, repeated) == from_the_end(search, extension, repeated + size) {
            repeated++;
        }
        let copies = 1 + repeated / size;
        let usual = searches[search.row].usual_copies[rule] * size;
        let enough = min(max(usual, searches[search.row].least_tokens[rule]), searches[search.row].most_tokens[rule]);
        if copies >= searches[search.row].least_copies[rule] && copies * size >= enough {
            return count - (copies - 1) * size;
        }
    }
    return 0;
}

fn with_ending(search: Progress, unjudged: Extension) -> Extension {
    var extension = unjudged;
    if is_end(extension.token) {
        extension.ending = i32(END_TOKEN);
        extension.kept = search.step;
        return extension;
    }
    let is_last = search.step + 1 >= search.max_tokens;
    var kept = without_loop(search, extension, 0);
    if is_last && kept == 0 {
        kept = without_loop(search, extension, 1);
    }
    extension.ending = i32(select(select(NO_ENDING, MAX_TOKENS, is_last), LOOP, kept > 0));
    extension.kept = select(search.step + 1, kept, kept > 0);
    return extension;
}

fn extend(search: Progress, parent: i32, rank: i32) -> Extension {
    let row = search.row + parent;
    let chosen = candidates[row * i32(CANDIDATES) + rank];
    var score = select(DEAD, 0.0, parent == 0);
    var bonus = searches[search.row].bonus;
    if search.step > 0 {
        score = lineage[node_at(search, parent, search.step - 1)].score;
        bonus = lineage[node_at(search, parent, search.step - 1)].bonus;
    }
    let is_live = score > DEAD && chosen.token >= 0;
    var state = table.rows[row].fallback_state;
    var refund = 0.0;
    score += chosen.logprob;
#if BIASED
    let transition = follow(table.rows[row].state, state, chosen.token);
    score += transition.gain;
    state = transition.state;
    refund = edges[state].refund;
#endif
#for i in MAX_BONUS_TOKENS
    if chosen.token == searches[search.row].bonus_tokens[$i] {
        score += bonus;
        bonus = 0.0;
    }
#endfor
    score += select(0.0, FORBIDDEN, is_end(chosen.token) && search.step < searches[search.row].min_tokens);
    score = select(DEAD, score, is_live);
    return with_ending(search, Extension(score, score - refund, chosen.logprob, bonus, parent, chosen.token, state, 0, 0));
}

// Gives the extension its two turns, and uses only the earlier.
fn take_turns(index: i32, count: i32) {
    let own = extensions[index];
    var ranks = vec2i();
    for (var other = 0; other < count; other++) {
        let scores = vec2f(extensions[other].score, extensions[other].after_refund);
        let own_scores = vec2f(own.score, own.after_refund);
        ranks += vec2i(select((scores > own_scores), (scores >= own_scores), other < index));
    }
    turns[2 * ranks.x] = select(-1, index, ranks.x <= ranks.y);
    turns[2 * ranks.y + 1] = select(index, -1, ranks.x <= ranks.y);
}

fn choose(search: Progress, count: i32) {
    outcome = Beam();
    grown = 0;
    best_mean = DEAD;
    if search.step > 0 {
        best_mean = lineage[node_at(search, 0, search.step - 1)].best_mean;
    }
    for (var beam = 0; beam < search.beams; beam++) {
        if candidates[(search.row + beam) * i32(CANDIDATES)].token < 0 {
            outcome.status = i32(FAULTY);
            return;
        }
    }
    let length = f32(search.step + 1);
    for (var turn = 0; turn < 2 * count && grown < search.beams; turn++) {
        let each = extensions[max(turns[turn], 0)];
        if turns[turn] >= 0 && each.score > DEAD {
            if each.ending == i32(NO_ENDING) {
                growing[grown] = turns[turn];
                grown++;
            } else if each.score / length > best_mean {
                best_mean = each.score / length;
                outcome = Beam(0, 0, 0, 0.0, 0, each.ending, each.parent, each.token, each.logprob, each.kept);
            }
        }
    }
    outcome.status = i32(OVER);
    if grown > 0 && best_mean < extensions[growing[0]].score / length {
        outcome.status = i32(GROWING);
    }
}

// A beam that no extension is left for repeats the first, and is dead.
fn chosen_for(beam: i32) -> Extension {
    return extensions[growing[select(0, beam, beam < grown)]];
}

// Gives each beam its parent's node of an earlier step.
fn inherit(search: Progress, step: i32) {
    var past: array<vec2i, MAX_BEAMS>;
    for (var beam = 0; beam < search.beams; beam++) {
        let at = node_at(search, chosen_for(beam).parent, step);
        past[beam] = vec2i(lineage[at].slot, lineage[at].token);
    }
    for (var beam = 0; beam < search.beams; beam++) {
        lineage[node_at(search, beam, step)].slot = past[beam].x;
        lineage[node_at(search, beam, step)].token = past[beam].y;
    }
}

fn advance(search: Progress, beam: i32) {
    let row = search.row + beam;
    let at = row * i32(MAX_STEPS) + table.rows[row].step;
    var result = Beam();
    if beam == 0 && search.beams > 0 {
        result = outcome;
    }
    result.status = select(i32(NOT_RUN), outcome.status, search.beams > 0);
    if result.status == i32(GROWING) {
        let chosen = chosen_for(beam);
        let score = select(DEAD, chosen.score, beam < grown);
        let slot = node_at(search, chosen.parent, search.step);
        lineage[node_at(search, beam, search.step)] = Node(slot, chosen.token, score, chosen.bonus, best_mean);
        result.parent = chosen.parent;
        result.token = chosen.token;
        result.logprob = chosen.logprob;
        result.state = chosen.state;
        table.rows[row].token = chosen.token;
        table.rows[row].state = chosen.state;
#for column in ADVANCED
        table.rows[row].$column += 1;
#endfor
    } else {
        table.rows[row].token = i32(NOT_SAMPLED);
        table.rows[row].step += 1;
    }
    out[at] = result;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) member: u32) {
    let thread = i32(member);
    let row = table.first + group.y;
    // No thread returns early: barriers may not depend on a table that is written.
    let rows = select(searches[row].beams, 0, is_spare(row));
    let fork = table.rows[row].fork;
    let step = table.rows[row].end - 1 - fork;
    let search = Progress(i32(row), select(rows, 0, has_ended(row)), fork, step, searches[row].max_tokens);
    let each = searches[row].candidates;
    let count = search.beams * each;

    for (var index = thread; index < count; index += THREADS) {
        extensions[index] = extend(search, index / each, index % each);
    }
    workgroupBarrier();
    for (var index = thread; index < count; index += THREADS) {
        take_turns(index, count);
    }
    workgroupBarrier();
    if thread == 0 && count > 0 {
        choose(search, count);
    }
    workgroupBarrier();
    storageBarrier();
    if count > 0 && outcome.status == i32(GROWING) {
        for (var earlier = thread; earlier < step; earlier += THREADS) {
            inherit(search, earlier);
        }
    }
    if thread < rows {
        advance(search, thread);
    }
}
