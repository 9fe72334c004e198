"""The parts of a run: a step, its folder, its starting weights, and saving."""
