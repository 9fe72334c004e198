"""What each `objective` makes of records: the learner's input, the loss and its denominator."""
