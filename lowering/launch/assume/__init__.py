"""Values left unsaid: which of them shape the kernel, and the smallest that work.

`trace` follows the unknowns through the kernel, `roles` says what each one does there, `ranges`
works out what can happen at given values, and `search` picks the values. All of it is an estimate:
the step that comes out is lifted and verified like one whose values were given.
"""
