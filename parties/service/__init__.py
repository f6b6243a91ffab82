"""The daemon: its gRPC service and the life cycle of its jobs."""
