// In place of logits, a greedy step's head stores the best of every 64, so that sampling has little left to read.

#include parts/epilogue
#include parts/best

@bind var<storage, read_write> out: array<Best>;

var<workgroup> bests: array<Best, 16u * TEAMS>;

// Every thread must call it. Sixteen hold each team's row; a thread of no team holds nothing.
fn summarise(team: u32, row: u32, column: u32, logits: vec4f) {
    let member = column / 4u % 16u;
    var best = NO_BEST;
#for i in 4
    best = merge(best, candidate(logits[$i], column + ${i}u));
#endfor
    if team < TEAMS {
        bests[16u * team + member] = best;
    }
    workgroupBarrier();
    if team < TEAMS && member == 0u && row < table.stop {
        for (var other = 1u; other < 16u; other++) {
            best = merge(best, bests[16u * team + other]);
        }
        out[row * SUMMARIES + column / 64u] = best;
    }
    workgroupBarrier();
}
