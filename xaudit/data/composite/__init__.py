"""Several inputs per row, passed to the model by position or by keyword."""
