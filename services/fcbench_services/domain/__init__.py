"""The types that the harness and the services exchange, free of protobuf and scikit-learn."""
