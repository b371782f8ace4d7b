"""The EM algorithm: the E-step, the M-step of each component family, and the loop."""
