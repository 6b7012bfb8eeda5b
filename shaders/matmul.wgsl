// Many rows times a matrix. A workgroup makes a tile of TILE_ROWS × 64 outputs, DEPTH quads of the
// inner dimension at a time; each of its 16 × 16 threads keeps THREAD_ROWS × 4 of them in registers.

#include weights/$TYPE
#include parts/rows
#include parts/input
#include parts/output

const TILE_ROWS = 16u * THREAD_ROWS;
const LOADERS = 256u / DEPTH;  // rows, or columns, that the workgroup loads at once

// The padding spreads a load's DEPTH quads over the memory banks.
const INPUT_STRIDE = TILE_ROWS + 8u / DEPTH;
const WEIGHT_STRIDE = 64u + 8u / DEPTH;
var<workgroup> input_tile: array<vec4f, DEPTH * INPUT_STRIDE>;
#if NATIVE_F16
alias TileWeight = vec4<f16>;  // exact for F16 weights, at half the traffic
#else
alias TileWeight = vec4f;
#endif
var<workgroup> weight_tile: array<TileWeight, DEPTH * WEIGHT_STRIDE>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_row = table.first + group.y * TILE_ROWS;
    let first_column = group.x * 64u;
    let depth = thread % DEPTH;
    let loader = thread / DEPTH;

#for i in INPUT_LOADS
    var input$i = open_input(first_row + loader + ${i}u * LOADERS);
#if NORM
    input_tile[thread] = moments(input$i, depth, DEPTH);
    workgroupBarrier();
    var sums$i = vec4f();
#for d in DEPTH
    sums$i += input_tile[loader * DEPTH + ${d}u];
#endfor
    input$i = with_norm(input$i, sums$i);
    workgroupBarrier();
#endif
#endfor

    // Column 4x + c lies at 16c + x in the tile, so neighbouring threads read neighbouring quads.
#for i in WEIGHT_LOADS
    let place$i = loader + ${i}u * LOADERS;
    let weights$i = min(first_column + place$i % 16u * 4u + place$i / 16u, COLUMNS - 1u) * QUADS;
#endfor

    let x = thread % 16u;
    let y = thread / 16u;
#for r in THREAD_ROWS
    var sum$r = vec4f();
#endfor

    for (var start = 0u; start < QUADS; start += DEPTH) {
        let quad = min(start + depth, QUADS - 1u);
        let is_inside = start + depth < QUADS;
#for i in INPUT_LOADS
        input_tile[depth * INPUT_STRIDE + loader + ${i}u * LOADERS] = select(vec4f(), read_input(input$i, quad), is_inside);
#endfor
#for i in WEIGHT_LOADS
        weight_tile[depth * WEIGHT_STRIDE + place$i] = TileWeight(decode(weights$i + quad));
#endfor
        workgroupBarrier();
#for d in DEPTH
        {
            let at = ${d}u * WEIGHT_STRIDE + x;
            let w = transpose(mat4x4f(
                vec4f(weight_tile[at]), vec4f(weight_tile[at + 16u]),
                vec4f(weight_tile[at + 32u]), vec4f(weight_tile[at + 48u]),
            ));
#for r in THREAD_ROWS
            let a$r = input_tile[${d}u * INPUT_STRIDE + y + 16u * ${r}u];
            sum$r = fma(a$r.xxxx, w[0], fma(a$r.yyyy, w[1], fma(a$r.zzzz, w[2], fma(a$r.wwww, w[3], sum$r))));
#endfor
        }
#endfor
        workgroupBarrier();
    }

#for r in THREAD_ROWS
    write_quad(first_row + y + 16u * ${r}u, first_column + 4u * x, sum$r);
#endfor
}
