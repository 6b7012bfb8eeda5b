// Dynamic time warping of one sequence's attention map per workgroup. A cell needs the one before it and the one above,
// so the threads sweep the map a diagonal at a time.

#include parts/rows

@bind var<storage, read> source: array<f32>;
@bind var<storage, read_write> paths: array<vec2f>;  // the best total up to a cell, and where that path entered its row
@bind var<storage, read_write> out: array<vec2f>;

fn fill_cell(row: i32, frame: i32, is_first: bool) {
    let at = row * i32(WIDTH) + frame;
    var path = vec2f();
    if frame > 0 {
        path = paths[at - 1];
    }
    if !is_first && paths[at - i32(WIDTH)].x > path.x {
        path = vec2f(paths[at - i32(WIDTH)].x, f32(frame));
    }
    paths[at] = vec2f(path.x + source[at], path.y);
}

fn around_peak(row: i32, span: vec2i, is_first: bool) -> vec2i {
    if span.y - span.x <= i32(BEFORE_PEAK) {
        return span;
    }
    var peak = span.x;
    var highest = -1.0;
    for (var frame = span.x; frame < span.y; frame++) {
        var total = 0.0;
#for i in WINDOW
        let near$i = frame + $i - i32(WINDOW / 2u);
        total += select(0.0, source[row * i32(WIDTH) + clamp(near$i, span.x, span.y - 1)], span.x <= near$i && near$i < span.y);
#endfor
        total *= select(1.0, 0.5, is_first && frame < i32(SINK));
        if total > highest {
            peak = frame;
            highest = total;
        }
    }
    return vec2i(max(span.x, peak - i32(BEFORE_PEAK)), min(span.y, peak + i32(AFTER_PEAK)));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if is_spare(table.first + group.y) {
        return;
    }
    let sequence = table.rows[table.first + group.y];
    let tokens = sequence.end - sequence.start;
    let frames = sequence.audio_end;

    for (var diagonal = 0; diagonal < tokens + frames - 1; diagonal++) {
        // Every thread takes every turn of this loop, or FXC would refuse the barrier after it.
        for (var first = 0; first < tokens; first += 256) {
            let token = first + i32(thread);
            if token < tokens && token <= diagonal && diagonal - token < frames {
                fill_cell(sequence.start + token, diagonal - token, token == 0);
            }
        }
        storageBarrier();
    }
    if thread == 0u {
        var stop = frames;
        for (var row = sequence.end - 1; row >= sequence.start; row--) {
            let first = paths[row * i32(WIDTH) + min(stop, frames - 1)].y;
            out[row] = vec2f(first, f32(stop));
            stop = i32(first);
        }
    }
    storageBarrier();
    for (var row = sequence.start + i32(thread); row < sequence.end; row += 256) {
        out[row] = vec2f(around_peak(row, vec2i(out[row]), row == sequence.start));
    }
}
