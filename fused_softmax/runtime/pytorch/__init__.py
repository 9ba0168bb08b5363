"""Makes plans into PyTorch ops, with rules for autograd, `vmap` and DTensors.

- `dispatch.py` takes a public function's call to its plan, through the cache of plans.
  `shortcuts.py` serves the smallest calls on the CPU.
- `op.py` has `Op`, a custom op with named arguments. `schema.py` declares its parameters, and `recording.py`
  puts its calls in autograd's graph. `refusal.py` stands for a gradient that there is none of,
  and `tangents.py` serves forward mode.
- `batching.py` and `sharding.py` have what the ops' rules for `vmap` and for DTensors share.
  `shards.py` takes a DTensor to its shard and back.
"""
