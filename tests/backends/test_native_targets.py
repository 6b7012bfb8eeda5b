"""The kernels for every processor, this one or not, checked by disassembling their machine code."""

import re
import shutil
import subprocess

import pytest
from kernel_cases import HEADS

from wavo.backends import known_answers as known
from wavo.backends.native import NativeBackend, compiler, program, stages, targets
from wavo.backends.native.kernels.attention_rounded import AttentionRounded
from wavo.backends.native.kernels.attention_tile import AttentionTile
from wavo.backends.native.kernels.parts.blocks import Layout
from wavo.backends.native.kernels.prepare import Inputs
from wavo.backends.native.kernels.product import Product
from wavo.backends.native.language.control import Routine
from wavo.graph.weights import F32, Q8_0

pytestmark = pytest.mark.slow

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# The vector register, then the instructions that multiply floats and 8-bit weights.
EXPECTED = {
    targets.named("avx512-vnni", X86, "znver4"): ("zmm", "vfmadd231ps", "vpdpwssd"),
    targets.named("avx512", X86, "skylake-avx512"): ("zmm", "vfmadd231ps", "vpmaddwd"),
    targets.named("avx2-vnni", X86, "alderlake"): ("ymm", "vfmadd231ps", "vpdpwssd"),
    targets.named("avx2", X86, "znver3"): ("ymm", "vfmadd231ps", "vpmaddwd"),
    targets.named("portable", X86, "core2"): ("xmm", "mulps", "mulps"),
    targets.named("portable", ARM, "neoverse-n1"): (".4s", "fmla", "fmla"),
}
every_target = pytest.mark.parametrize("target", EXPECTED, ids=lambda target: f"{target.name} {target.processor}")


@pytest.fixture
def objdump(tmp_path):
    """Compiles routines, and runs GNU's objdump on them."""
    if "elf64-littleaarch64" not in ((shutil.which("objdump") and subprocess.getoutput("objdump --info")) or ""):
        pytest.skip("there is no objdump for both x86 and Arm; `make test` installs one on Debian")

    def run(routines, target, *options):
        paths = [tmp_path / f"{index}.o" for index in range(len(routines))]
        for routine, path in zip(routines, paths, strict=True):
            path.write_bytes(compiler.compile_routine(routine, "kernel", target))
        return subprocess.check_output(["objdump", "--disassemble", "--no-show-raw-insn", *options, *paths], text=True)

    return run


def hottest_loop(listing, multiply):
    """Of the loops that hold no other branch, the one with the most of this instruction."""
    loops, block = [], []
    for address, text in re.findall(r"^ +([0-9a-f]+):\t(.*)", listing, re.MULTILINE):
        block.append((int(address, 16), text))
        if branch := re.search(r"([0-9a-f]+) <kernel", text):
            if block[0][0] <= int(branch[1], 16) < block[-1][0]:
                loops.append([text for address, text in block if address >= int(branch[1], 16)])
            block = []
    products = [loop for loop in loops if not re.search(r"slld|shl\tv", " ".join(loop))]  # those are exp
    return max(products, key=lambda loop: sum(multiply in text for text in loop))


@every_target
def test_the_inner_loops_are_vector_code_that_keeps_its_sums_in_registers(target, objdump):
    register, for_floats, for_bytes = EXPECTED[target]
    in_pairs = target.has_integer_products
    routines = {
        Product(Layout(Q8_0, 416, in_pairs), Inputs(416, in_pairs, False)): for_bytes,
        Product(Layout(F32, 416, False), Inputs(416, False, False)): for_floats,
        AttentionTile(HEADS["tiny"], is_compact=False): for_floats,
    }
    for routine, multiply in routines.items():
        loop = hottest_loop(objdump([routine], target), multiply)
        products = [text for text in loop if multiply in text]
        assert len(products) >= 2 * target.tile_rows and all(register in text for text in products), routine
        assert [text for text in loop if re.search(r"\(%rsp|\[sp", text)] == [], routine


def kinds_of(base):
    """The package's routines that have a body."""
    for kind in base.__subclasses__():
        if kind.__module__.startswith("wavo.") and hasattr(kind, "write"):
            yield kind
        yield from kinds_of(kind)


@every_target
def test_every_kernel_compiles_to_code_that_stands_alone(target, objdump, monkeypatch):
    """A call to the C library would fail to link on some system, and an instruction of a better set would crash."""
    routines = set()
    for module in (compiler, program, stages):
        monkeypatch.setattr(module, "address_of", lambda routine, target: routines.add(routine) or 1)
    for _, build, arguments in known.cpu_checks(thorough=True):
        build(case := known.Case(), *arguments)
        NativeBackend(target, 1).compile(case.tape, case.outputs)
    unused = set() if target.has_integer_products else {AttentionRounded}
    assert set(kinds_of(Routine)) - {type(routine) for routine in routines} == unused, "no known answer runs it"
    listing = objdump(routines, target, "--syms")
    assert "*UND*" not in listing and "(bad)" not in listing
    allowed = {*EXPECTED[target], *["ymm"] * (target.lanes == 16)}
    assert {word for word in ("ymm", "zmm", "vpdpwssd") if word in listing} <= allowed
    if target.name == "avx2-vnni":  # the same name also has an encoding that needs AVX-512
        assert listing.count("vpdpwssd") == listing.count("{vex} vpdpwssd")
    if target.is_arm:  # other counters are closed to programs
        assert set(re.findall(r"mrs\t\w+, (\w+)", listing)) == {"cntvct_el0"}


@pytest.mark.parametrize(
    ("features", "names"),
    [
        ("sse2 avx", []),
        ("avx2 fma f16c bmi2 avxvnni", ["avx2-vnni", "avx2"]),
        ("avx2 fma f16c bmi2 avx512f avx512cd", ["avx2"]),
        ("avx2 fma f16c bmi2 avx512f avx512bw avx512dq avx512vl avx512vnni", ["avx512-vnni", "avx512", "avx2"]),
    ],
    ids=["Sandy Bridge", "Alder Lake", "Knights Landing", "Zen 4"],
)
def test_a_processor_gets_what_it_has(features, names):
    assert [target.name for target in targets.supported(X86, "", set(features.split()))] == [*names, "portable"]
