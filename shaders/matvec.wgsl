// A few rows times a matrix, where reading the weights is the whole cost. Each run of LANES threads
// walks four weight rows side by side, and uses what it decodes for ROWS input rows.

#include weights/$TYPE
#include parts/rows
#include parts/input
#include parts/output
#include parts/lane_sum

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_row = table.first + group.y * ROWS;
    let column = (group.x * THREADS + thread) / LANES * 4u;
    let lane = thread % LANES;
    let starts = min(vec4u(column) + vec4u(0u, 1u, 2u, 3u), vec4u(COLUMNS - 1u)) * QUADS;

#for r in ROWS
    var input$r = open_input(first_row + ${r}u);
#if NORM
    input$r = with_norm(input$r, lane_sum(moments(input$r, lane, LANES), thread));
#endif
    var sum$r = vec4f();
#endfor

    for (var quad = lane; quad < QUADS; quad += LANES) {
        let at = starts + quad;
        let w = mat4x4f(decode(at.x), decode(at.y), decode(at.z), decode(at.w));
#for r in ROWS
        sum$r += read_input(input$r, quad) * w;
#endfor
    }

    // Lane r finishes row r.
    var mine = vec4f();
#for r in ROWS
    mine = select(mine, lane_sum(sum$r, thread), lane == ${r}u);
#endfor
    if lane < ROWS {
        write_quad(first_row + lane, column, mine);
    }
}
