"""Statistical inference on p x p results, shared by both splits."""
