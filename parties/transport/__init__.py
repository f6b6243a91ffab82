"""Mutual TLS, gRPC connections and the channel between roles."""
