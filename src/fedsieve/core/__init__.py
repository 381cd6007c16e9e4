"""What every recipe stands on: the model's layout, the validation gate, the cohort and stored state."""
