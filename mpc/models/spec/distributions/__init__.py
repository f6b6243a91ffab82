"""The response distributions, in plaintext. `mpc.models.spec.families` finds them by name."""
