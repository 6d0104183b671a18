"""Other people's checkpoint conventions, converted to the plain tensors that `Experts` takes."""
