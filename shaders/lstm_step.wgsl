// One LSTM step for each row, from the state in one of its two slots into the other. A thread has one of QUADS quads.

#include parts/rows
#include parts/functions

@bind var<storage, read> source: array<vec4f>;
@bind var<storage, read> recurrent: array<vec4f>;
@bind var<storage, read_write> cells: array<vec4f>;
@bind var<storage, read_write> out: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    let quad = group.x * THREADS + thread;
    if has_ended(row) || quad >= QUADS {
        return;
    }
    let slot = u32(table.rows[row].slot);
    let before = slot ^ 1u;
    let has_begun = table.rows[row].position > 0;
    // The gates i, f, g and o.
#for i in 4
    let share$i = select(vec4f(), recurrent[(4u * before + ${i}u) * QUADS + quad], has_begun);
    let gate$i = source[(4u * row + ${i}u) * QUADS + quad] + share$i;
#endfor
    let kept = apply_sigmoid(gate1) * select(vec4f(), cells[before * QUADS + quad], has_begun);
    let cell = kept + apply_sigmoid(gate0) * apply_tanh(gate2);
    cells[slot * QUADS + quad] = cell;
    out[row * QUADS + quad] = apply_sigmoid(gate3) * apply_tanh(cell);
}
