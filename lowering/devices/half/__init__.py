"""For devices that hold floats as f16: forms that stay in range, and a measure of the loss."""
