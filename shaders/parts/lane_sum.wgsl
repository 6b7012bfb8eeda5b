// Sums a value over each run of LANES threads, and gives the sum to all of them.
// Every thread of the workgroup must call it. The first SHUFFLES halvings use subgroup operations.

#if SHARED_TERMS
var<workgroup> lane_terms: array<vec4f, THREADS>;
#endif

fn lane_sum(value: vec4f, thread: u32) -> vec4f {
    var sum = value;
#for i in SHUFFLES
    sum += subgroupShuffleXor(sum, 1u << ${i}u);
#endfor
#if SHARED_TERMS
    lane_terms[thread] = sum;
    workgroupBarrier();
    let first = thread - thread % LANES;
    sum = vec4f();
#for i in SHARED_TERMS
    sum += lane_terms[first + (${i}u << SHUFFLES)];
#endfor
    workgroupBarrier();
#endif
    return sum;
}
