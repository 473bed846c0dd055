"""The gRPC contract between the harness and the services."""
