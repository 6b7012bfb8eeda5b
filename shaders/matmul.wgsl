// Many rows times a matrix. A workgroup of ACROSS × DOWN threads makes a tile of outputs, DEPTH quads of the inner
// dimension at a time; each thread keeps THREAD_ROWS × THREAD_QUADS quads of them in registers. With PREFETCH, it
// fetches the next part of the inner dimension before it multiplies this one.

#include weights/$TYPE
#include parts/input
#include parts/multiply
#if SUMMARIES
#include parts/summary
#else
#include parts/output
#endif

const TILE_ROWS = DOWN * THREAD_ROWS;
const BAND = ACROSS * 4u;  // columns, of which each thread has one quad
const TILE_COLUMNS = BAND * THREAD_QUADS;
const THREADS = ACROSS * DOWN;
const LOADERS = THREADS / DEPTH;  // rows, or columns, that the workgroup loads at once

// The padding spreads a load's DEPTH quads over the memory banks.
const INPUT_STRIDE = TILE_ROWS + 8u / DEPTH;
const WEIGHT_STRIDE = TILE_COLUMNS + 8u / DEPTH;
var<workgroup> input_tile: array<vec4f, DEPTH * INPUT_STRIDE>;
#if NATIVE_F16
alias TileWeight = vec4<f16>;  // exact for F16 weights, at half the traffic
#else
alias TileWeight = vec4f;
#endif
var<workgroup> weight_tile: array<TileWeight, DEPTH * WEIGHT_STRIDE>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_row = table.first + group.y * TILE_ROWS;
    if is_spare(first_row) {
        return;
    }
    let first_column = group.x * TILE_COLUMNS;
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

    // A band's column 4x + c lies at ACROSS × c + x in it, so neighbouring threads read neighbouring quads.
#for i in WEIGHT_LOADS
    let spot$i = loader + ${i}u * LOADERS;
    let column$i = first_column + spot$i / BAND * BAND + spot$i % ACROSS * 4u + spot$i % BAND / ACROSS;
    let weights$i = min(column$i, COLUMNS - 1u) * QUADS;
#endfor

    let x = thread % ACROSS;
    let y = thread / ACROSS;
#for q in THREAD_QUADS
#for r in THREAD_ROWS
    var sum${q}_$r = vec4f();
#endfor
#endfor
#if PREFETCH
#for i in INPUT_LOADS
    var next_input$i = read_input(input$i, min(depth, QUADS - 1u));
#endfor
#for i in WEIGHT_LOADS
    var next_weights$i = decode(weights$i + min(depth, QUADS - 1u));
#endfor
#endif

    for (var start = 0u; start < QUADS; start += DEPTH) {
        let is_inside = start + depth < QUADS;
#if !PREFETCH
        let quad = min(start + depth, QUADS - 1u);
#endif
#for i in INPUT_LOADS
#if !PREFETCH
        let next_input$i = read_input(input$i, quad);
#endif
        input_tile[depth * INPUT_STRIDE + loader + ${i}u * LOADERS] = select(vec4f(), next_input$i, is_inside);
#endfor
#for i in WEIGHT_LOADS
#if !PREFETCH
        let next_weights$i = decode(weights$i + quad);
#endif
        weight_tile[depth * WEIGHT_STRIDE + spot$i] = TileWeight(next_weights$i);
#endfor
        workgroupBarrier();
#if PREFETCH
        let quad = min(start + DEPTH + depth, QUADS - 1u);
#for i in INPUT_LOADS
        next_input$i = read_input(input$i, quad);
#endfor
#for i in WEIGHT_LOADS
        next_weights$i = decode(weights$i + quad);
#endfor
#endif
#for d in DEPTH
        {
#for q in THREAD_QUADS
            let at$q = ${d}u * WEIGHT_STRIDE + ${q}u * BAND + x;
            let w$q = transpose(mat4x4f(
                vec4f(weight_tile[at$q]), vec4f(weight_tile[at$q + ACROSS]),
                vec4f(weight_tile[at$q + 2u * ACROSS]), vec4f(weight_tile[at$q + 3u * ACROSS]),
            ));
#endfor
#for r in THREAD_ROWS
            let x$r = input_tile[${d}u * INPUT_STRIDE + y + DOWN * ${r}u];
#for q in THREAD_QUADS
            sum${q}_$r = add_products(sum${q}_$r, x$r, w$q);
#endfor
#endfor
        }
#endfor
        workgroupBarrier();
    }

#for r in THREAD_ROWS
    let place$r = load_place(first_row + y + DOWN * ${r}u);
#endfor
#for q in THREAD_QUADS
    {
        let column = first_column + ${q}u * BAND + 4u * x;
#for r in THREAD_ROWS
        let results$r = finish(sum${q}_$r, load_operands(place$r, column));
#endfor
#for r in THREAD_ROWS
#if SUMMARIES
        summarise(y, place$r.row, column, results$r);
#else
        write_results(place$r, column, results$r);
#endif
#endfor
    }
#endfor
}
