"""The modules that `import flash_attn` gives after `patch_flash_attn`.

    handle.py, startup/           turn the patch on: in this process, or for `python -m attention run`
    finder.py                     answers Python's imports and metadata queries, from the table in names.py
    transformers_checks.py        lets transformers choose flash-attn on a CPU
    version2.py, version3.py      the attention functions of flash-attn 2 and 3; latent.py has the latter's qv
    appending.py                  version 3's appends that take a call of their own
    passes2.py, passes3.py        their private forward and backward passes; backward.py has what those share
    padding.py, rotary.py         flash-attn's helpers, in plain PyTorch
    loss.py                       its cross-entropy
    rotary_layer.py, mha.py       its modules, with inner_attention.py and generation.py

A file's `__all__` lists the names that it gives to flash-attn's modules.
"""
