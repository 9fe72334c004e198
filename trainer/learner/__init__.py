"""A sharded model with forward, forward_backward and optim_step, and the memory trial that tunes it."""
