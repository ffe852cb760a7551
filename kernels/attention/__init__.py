"""The kernels behind `beta_attention` and `axis_attention`. `launchers` chooses among them by length."""
