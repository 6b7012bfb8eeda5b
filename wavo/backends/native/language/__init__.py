"""A small language for kernels: Python that, as it runs, writes LLVM IR.

    total = Variable(zeros())
    for at in loop(0, width, target().lanes):
        total += x.vector(at) * x.vector(at)

A Python number is a constant of the code, and a `Value` is known only when the code runs. So `for ... in range` and
`if` unroll and specialise, while `for ... in loop` and `with when` become loops and branches.
"""
