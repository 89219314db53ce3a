"""Provider and model rules, as dated and sourced data."""
