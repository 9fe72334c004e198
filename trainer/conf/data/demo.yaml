# 300 short word problems with reasoning, generated on the spot.
path: builtin:arithmetic
eval_fraction: 0.1
