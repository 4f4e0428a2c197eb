"""Score a quantized model by its task's own figure, beside the float model, and judge the loss."""
