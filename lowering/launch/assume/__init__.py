"""Values left unsaid: which of them shape the kernel, and the smallest that work.

`trace` follows the unknowns through the kernel once, and `roles` says what each one does there.
At given values, `forms` turns terms into sums, `regions` tells what can happen, and `faults` what
is wrong. `search` picks the values, and `guess` hands them to the compiler.

The lifter cannot do this job. It needs every size as a number, because `i * n + k` is affine only
then, and it is exact, so it refuses bad values and is too slow to try hundreds. This is an estimate
that takes any kernel: the step that comes out is lifted and verified like any other.
"""
