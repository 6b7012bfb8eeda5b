"""The instruction sets that kernels are made for, and which of them a processor has."""

from dataclasses import dataclass

_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# Best first. Each has the CPU features that it needs, the floats in a vector, and the number of vector registers.
_X86 = {
    "avx512-vnni": ((*_AVX512, "avx512vnni"), 16, 32),
    "avx512": (_AVX512, 16, 32),
    "avx2-vnni": ((*_AVX2, "avxvnni"), 8, 16),
    "avx2": (_AVX2, 8, 16),
}
_ARM = ("aarch64", "arm64")
PORTABLE = "portable"
NAMES = (*_X86, PORTABLE)


@dataclass(frozen=True)
class Target:
    name: str
    triple: str  # LLVM's name for the architecture and the system
    processor: str  # affects only instruction scheduling; `features` decides which instructions may be used
    features: tuple[str, ...]
    lanes: int  # floats in a vector
    registers: int  # vectors that fit the registers

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(_ARM)

    @property
    def has_integer_products(self) -> bool:
        """Whether kernels multiply 16-bit integers, which is faster than floats from AVX2 on. On Arm it is not."""
        return self.name != PORTABLE

    @property
    def has_vnni(self) -> bool:  # whether one instruction multiplies 16-bit integers and adds the products to a sum
        return self.name.endswith("vnni")

    @property
    def has_halves(self) -> bool:
        """Whether one instruction converts float16."""
        return "f16c" in self.features or self.is_arm

    @property
    def panel(self) -> int:
        """Columns in a register tile (the sums that a product keeps in registers), and rows in a panel of weights."""
        return 2 * self.lanes

    @property
    def tile_rows(self) -> int:
        """Rows in a register tile. At two vectors a row, its sums take three quarters of the registers."""
        return self.registers * 3 // 8


def named(name: str, triple: str, processor: str) -> Target:
    if name != PORTABLE:
        return Target(name, triple, processor, *_X86[name])
    if triple.startswith(_ARM):  # NEON has 32 registers of 4 floats, and two are used as one vector
        return Target(name, triple, processor, (), lanes=8, registers=16)
    return Target(name, triple, processor, (), lanes=4, registers=12)  # of SSE2's 16, 4 hold copies of operands


def supported(triple: str, processor: str, features: set[str]) -> list[Target]:
    """The targets that a processor with these features can run, best first. The last is the portable one."""
    names = [name for name, (needed, _, _) in _X86.items() if features.issuperset(needed)]
    return [named(name, triple, processor) for name in (*names, PORTABLE)]
