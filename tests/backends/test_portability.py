"""What can be known of other GPUs without one: a second API, a stricter validator, and translation."""

import itertools
import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from conftest import IS_FULL_SIZE, ROOT, WORDS, python, words_of
from kernel_cases import HEADS, TUNINGS, looping, query_and_attention, stages
from wine import Windows, windows_path

from wavo.backends import known_answers as known
from wavo.backends.webgpu import shader
from wavo.backends.webgpu.kernels.tuning import Tuning
from wavo.graph import ops
from wavo.graph.fusion import fuse
from wavo.graph.rows import Rows
from wavo.graph.weights import F16, Q8_0, TENSOR_TYPES
from wavo.nn.layers import rotary

pytestmark = pytest.mark.portability
TOOLS = ROOT / ".tools"
FUNCTIONS = ops.Function.__args__
FEATURED = [*dict.fromkeys(TUNINGS), Tuning(subgroup=4, native_f16=True), Tuning(subgroup=32, native_f16=True)]


def chains():
    """Every combination of stages; the functions and tensor types take turns."""
    case, functions, kinds = (
        known.Case(),
        itertools.cycle(FUNCTIONS),
        itertools.cycle(TENSOR_TYPES[:-1] + TENSOR_TYPES[::-1]),
    )
    linears = [None, *itertools.product((False, True), repeat=2)]
    stores = [None, (256, None), (128, rotary(64, 32, 1e4)), (256, rotary(64, 64, 1e4))]
    for taps, centred, linear, activates, adds, store in itertools.product(
        (None, 1), (None, False, True), linears, (0, 1), (0, 1), stores
    ):
        has_bias, is_gated = linear or (False, False)
        if is_gated and store:  # never fused
            continue
        x, weight = ops.Tensor(Rows(), 256), case.weight(next(kinds), 256, 256)
        yield ops.Chain(
            x.like(256 - (store[0] if store else 0)),
            x,
            taps,
            None if centred is None else ops.Norm(case.floats(256), 1e-5, centred),
            linear
            and ops.Linear(
                (weight,) * (1 + is_gated),
                case.floats(256 << is_gated) if has_bias else None,
                next(functions) if is_gated else None,
            ),
            ops.Activation(next(functions)) if activates else None,
            x if adds else None,
            store and ops.Store(ops.Cache(store[0]), store[1]),
        )


def tapes():
    """Each fused, and with its outputs."""
    builds = [
        *((build, *arguments) for _, build, arguments in known.gpu_checks(thorough=True)),
        (known.linear, F16, 1, 32, 8192, False),
        (known.linear, F16, 1, 32, 64, True),
        *((known.attention, heads, [2], dense) for heads in HEADS.values() for dense in (False, True)),
        (known.attention, replace(HEADS["gemma"], size=128, cross=True), [2], True),
        *((query_and_attention, kind, HEADS["base, cross"], 1) for kind in (Q8_0, F16)),
        *((looping, kind, 1, 200, (2, 3), is_sampled) for kind in (Q8_0, F16) for is_sampled in (False, True)),
        (known.attention, HEADS["tiny"], [2], True, True),
        (searching_to_an_end,),
        (moved_slots,),
    ]
    for build, *arguments in builds:
        build(case := known.Case(), *arguments)
        yield fuse(case.tape, case.outputs), case.outputs


def searching_to_an_end(case):
    known.beam_search(case, 4, 5, False)
    case.tape[-1] = replace(case.tape[-1], end_tokens=(2, 3))


def moved_slots(case):
    cache = HEADS["tiny"].new_cache()
    ops.Store(cache)(ops.gather(cache, 1, Rows(), case.tape))


@pytest.fixture(scope="module")
def sources():
    work = [(([chain], ()), tuning) for chain, tuning in zip(chains(), itertools.cycle(FEATURED))]
    work += itertools.product(tapes(), FEATURED)
    staged = [stage for tape, tuning in work for stage in stages(*tape, tuning)]
    return sorted({launch.built.source for stage in staged for choices in stage.dispatches for launch in choices})


def test_the_variants_use_every_line_of_every_shader(sources):
    generated = {line for source in sources for line in source.splitlines()}
    for path in (ROOT / "shaders").rglob("*.wgsl"):
        lines = shader._lines(path.relative_to(ROOT / "shaders").with_suffix("").as_posix())
        assert [line for line in lines if not re.search(r"^#|\$|@bind", line) and line not in generated] == [], (
            path.name
        )


def test_dawn_accepts_every_variant(sources, tmp_path):
    # Dawn wants subgroups declared; naga does not know the directive yet.
    (tmp_path / "sources.json").write_text(
        json.dumps(["enable subgroups;\n" * ("subgroupShuffle" in source) + source for source in sources])
    )
    script = """if True:
        import json, sys, wgpudawn
        device = wgpudawn.gpu.request_adapter_sync().request_device_sync(required_features=["shader-f16", "subgroups"])
        def accepts(source):
            try:
                return bool(device.create_shader_module(code=source))
            except wgpudawn.GPUError as error:
                print(error, file=sys.stderr)
        assert all(map(accepts, json.load(open(sys.argv[1]))))
        entry = "@compute @workgroup_size(2) fn main(@builtin(local_invocation_index) i: u32)"
        assert accepts(entry + "{ workgroupBarrier(); }")
        assert not accepts(entry + "{ if i > 0 { workgroupBarrier(); } }")
    """
    (driver,) = TOOLS.glob("conda/share/vulkan/icd.d/lvp_icd*.json")
    python(script, tmp_path / "sources.json", env={"PYTHONPATH": str(TOOLS / "dawn"), "VK_ICD_FILENAMES": str(driver)})


def in_node(script, given):
    command = ["node", "--input-type=module", "-e", script]
    done = subprocess.run(command, input=json.dumps(given), cwd=TOOLS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def test_every_variant_translates_and_fits_workgroup_memory(sources):
    script = """
        import { parseWgsl, validate, writeHlsl, writeMsl } from "naga-wasm";
        import { readFileSync } from "node:fs";
        console.log(JSON.stringify(JSON.parse(readFileSync(0)).map((source) => {
            const module = parseWgsl(source), info = validate(module);
            // Without optional features a shader must suit FXC, which stops at model 5.1.
            const hlsl = writeHlsl(module, info, { shaderModel: /subgroup|enable f16/.test(source) ? "6_2" : "5_1" });
            const isKernel = writeMsl(module, info, { langVersion: [2, 4] }).includes("kernel void");
            info.free(); module.free();
            return [isKernel, hlsl.match(/^groupshared .*$/gm) ?? [], hlsl.match(/numthreads\\((\\d+), 1, 1\\)/)[1]];
        })));
    """
    sizes, totals = {"float": 4, "float2": 8, "float4": 16, "half4": 8, "Best": 16, "Running": 32}, []
    sizes |= {"int": 4, "uint": 4, "float4x4": 64, "Extension": 36, "Beam": 40}
    for is_kernel, shared, threads in in_node(script, sources):
        assert is_kernel and int(threads) <= 256
        totals.append(
            sum(sizes[line.split()[1]] * math.prod(map(int, re.findall(r"\[(\d+)\]", line))) for line in shared)
        )
    print(f"{len(totals)} variants; at most {max(totals)} bytes of workgroup memory")
    assert len(totals) == len(sources) and 12_000 < max(totals) <= 16_384


FXC = """if True:
    import ctypes, json, sys
    from concurrent.futures import ThreadPoolExecutor
    compiler = ctypes.WinDLL(sys.argv[1])
    def error_of(source):
        code, errors, text = ctypes.c_void_p(), ctypes.c_void_p(), source.encode()
        arguments = None, None, None, b"main", b"cs_5_1", 1 << 11, 0  # the flag is for strictness
        results = map(ctypes.byref, (code, errors))
        if compiler.D3DCompile(text, ctypes.c_size_t(len(text)), *arguments, *results):
            return ctypes.WINFUNCTYPE(ctypes.c_char_p)(3, "GetBufferPointer")(errors).decode()
    print(json.dumps(list(ThreadPoolExecutor(2).map(error_of, json.load(open(sys.argv[2]))))))
"""


def test_microsofts_compiler_takes_the_portable_shaders(tmp_path):
    staged = [stage for tape in tapes() for stage in stages(*tape, Tuning())]
    built = {launch.built.name: launch.built.source for it in staged for choices in it.dispatches for launch in choices}
    script = """
        import { parseWgsl, validate, writeHlsl } from "naga-wasm";
        import { readFileSync } from "node:fs";
        console.log(JSON.stringify(JSON.parse(readFileSync(0)).map((source) => {
            const module = parseWgsl(source);
            return writeHlsl(module, validate(module), { shaderModel: "5_1" });
        })));
    """
    translated = in_node(script, list(built.values()))
    # No kernel needs its workgroup memory cleared, and FXC unrolls the clearing.
    translated = [re.sub(r"(?m)^ {8}\w+ = \(\w+(\[\d+\])*\)0;$", "", source) for source in translated]
    refused = "[numthreads(1, 1, 1)] void main(uint i : SV_GroupIndex) { undeclared[i] = 1; }"
    (tmp_path / "hlsl.json").write_text(json.dumps([*translated, refused]))
    paths = map(windows_path, (TOOLS / "d3dcompiler_47.dll", tmp_path / "hlsl.json"))
    *errors, refusal = json.loads(Windows(tmp_path).run("-c", FXC, *paths).stdout)
    assert {name: error for name, error in zip(built, errors, strict=True) if error} == {}
    assert len(errors) > 100 and "undeclared" in refusal


INDEX = r"\[(?:[^][]|\[[^][]*\])*\]"
WHOLE_FUNCTION = re.compile(r"^fn .*?^}", re.DOTALL | re.MULTILINE)


def array_depths(code):
    """How many arrays deep each variable, parameter and field is that the code declares."""
    declared = re.findall(r"\b(\w+): (\S+)", code) + re.findall(r"\bvar (\w+) = (\S+)", code)
    return {name: kind.count("array<") for name, kind in declared}


def dynamic_vector_writes(source):
    """The places assigned to that have a computed index into anything but an array."""
    outer = array_depths(WHOLE_FUNCTION.sub("", source))
    for function in WHOLE_FUNCTION.findall(source):
        depths = outer | array_depths(function)
        for place in re.findall(rf"\b(\w+(?:\.\w+|{INDEX})+) *(?:[-+*/%&|^]?=(?!=)|\+\+|--)", function):
            for name, indexes in re.findall(rf"(\w+)((?:{INDEX})*)", place):
                components = re.findall(INDEX, indexes)[depths.get(name, 0) :]
                if any(re.search(r"\b[a-z]", index) for index in components):  # constants are in capitals
                    yield place


def test_no_shader_writes_a_vector_at_a_dynamic_index(sources):
    """FXC cannot compile that."""
    declared = "var<workgroup> tile: array<vec4f, 4>;\nfn main() {\nvar sums = vec4f();\n"
    allowed = "tile[i] = x; tile[i][2] = y; sums[3u] += y; y = sums[i]; tile[order[i]].x = y;"
    refused = ["sums[i]", "tile[i][i % 4u]", "tile[0][order[i]]", "operands.bias[i]"]
    example = declared + allowed + "".join(f"if y > 0.0 {{ {place} += y; }}" for place in refused) + "\n}"
    assert list(dynamic_vector_writes(example)) == refused
    assert {place for source in sources for place in dynamic_vector_writes(source)} == set()


def test_only_the_guarded_function_calls_tanh(sources):
    """Metal's overflows. test_kernels.py shows that the guard holds."""
    functions = {function for source in sources for function in source.split("fn ")}
    assert {body.partition("(")[0] for body in functions if re.search(r"\btanh\(", body)} == {"apply_tanh"}


@pytest.mark.parametrize("api", ["Vulkan", "OpenGL"])
def test_a_transcription_within_the_guaranteed_limits(tiny_path, api):
    script = """if True:
        import sys, soundfile, wavo
        from wavo.engine.loaded_model import scheduler_of
        model = wavo.Moonshine.load(sys.argv[1], "gpu")
        device = scheduler_of(model).placement.backend.device
        assert sys.argv[2] in model.device and not device.features and device.largest_buffer == 128 << 20
        print(model.transcribe(soundfile.read("assets/sample.wav")[0][:58000]).text)
    """
    heard = python(
        script.replace("assets/", f"{ROOT}/assets/"),
        tiny_path,
        api,
        env={"WGPU_BACKEND_TYPE": api, "WAVO_PORTABLE": "1"},
    )
    assert words_of(heard) == WORDS[:12]


def test_the_kernels_on_opengl():
    """The known answers reach every kernel and type. Their many awkward sizes take minutes to compile."""
    chosen = "" if IS_FULL_SIZE else "not (candidate or every_type or width or test_attention or summaries)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/backends/test_kernels.py",
        "tests/backends/test_submissions.py",
        "-k",
        chosen,
    ]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"WGPU_BACKEND_TYPE": "OpenGL"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]
